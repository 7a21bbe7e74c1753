-- Processes that have waiters take turns. A line is one string with a place for each process. Each part of a key has
-- a line, and the tiers of the whole key share one.
--
-- Whoever is there may take the room, except what is kept for processes that have had fewer turns. Say A has had 12
-- turns and B 10, and B has five waiters that cost 3 each. Then A must leave room for two of them, which is 6.
-- That is among equals. Room is kept for all waiters of a higher priority, and for none of a lower one.
local call, min, max, encode, decode = redis.call, math.min, math.max, struct.pack, struct.unpack
-- A place is these numbers, and then what its first waiter costs in each tier.
local PROCESS, LAPSES, SINCE, TURNS, WAITING = 1, 2, 3, 4, 5
-- A slot idles each time it changes hands. So nothing is kept for a process that is only SLACK turns behind, unless
-- it has not been served for PATIENCE milliseconds.
local SLACK, PATIENCE = 4, 100
local MOST_PLACES = 128
-- A place's priority is the fraction of its LAPSES, so a release that knows no priority keeps it, and writes "normal".
local FRACTIONS, PRIORITIES = { [0] = 0.25, 0, 0.5 }, { [0.25] = 0, [0] = 1, [0.5] = 2 }

return function(now, process, tiers, plan, position)
  local fields = WAITING + #tiers
  local layout, behind, is_part, lasts, stays, priority = '>' .. string.rep('d', fields), {}, {}
  lasts, stays, priority, position = decode('<ddd', plan, position)
  for t = 1, #tiers do behind[t], is_part[t], position = decode('<dd', plan, position) end

  -- The other processes' places, with this one's as `own`.
  local function read(key)
    local line, stored = { key = key, tiers = {} }, call('GET', key) or ''
    if #stored % (8 * fields) ~= 0 then error(require('foreign')) end
    for at = 1, #stored, 8 * fields do
      local place = { decode(layout, stored, at) }
      -- Below 0 if it goes before this check, and above if after.
      place.rank = (PRIORITIES[place[LAPSES] % 1] or 1) - priority
      if place[LAPSES] >= now + 1 then line[place[PROCESS] == process and 'own' or #line + 1] = place end
    end
    line.is_stored = line.own or #line > 0
    -- Turns count only among equals, so with another priority this process starts anew.
    line.own = line.own and line.own.rank == 0 and line.own or { process, 0, now, 0, 0 }
    return line
  end

  local function write(line, waiting)
    local own = line.own
    own[LAPSES], own[WAITING] = now + lasts + FRACTIONS[priority], waiting
    if #line == 0 and waiting == 0 then return call('DEL', line.key) end
    for t, tier in ipairs(tiers) do own[WAITING + t] = tier[4] end
    -- In a full line, whoever has the lowest priority and the most turns gives way.
    if #line >= MOST_PLACES then table.sort(line, function(a, b) return a.rank < b.rank or a.rank == b.rank and a[TURNS] < b[TURNS] end) end
    local pieces, lapses = { encode(layout, unpack(own, 1, fields)) }, own[LAPSES]
    for i = 1, min(#line, MOST_PLACES - 1) do
      pieces[i + 1], lapses = encode(layout, unpack(line[i], 1, fields)), max(lapses, line[i][LAPSES])
    end
    call('SET', line.key, table.concat(pieces), 'PX', string.format('%d', lapses - now))
  end

  -- A process saves up no turns while it has no waiters. It starts level with the one that is furthest behind.
  local function join(line)
    local least, most = math.huge, 0
    for _, place in ipairs(line) do
      if place.rank == 0 then most = max(most, place[TURNS]) end
      if place.rank == 0 and place[WAITING] > 0 then least = min(least, place[TURNS]) end
    end
    line.own[TURNS], line.own[SINCE] = max(line.own[TURNS], min(least, most)), now
  end

  -- A fixed window gains no room before it ends, so it is no use to keep any for a cost that does not fit now.
  local function must_await_next_window(place, line, rooms)
    for _, t in ipairs(line.tiers) do
      if tiers[t].is_fixed and place[WAITING + t] > rooms[t] then return true end
    end
  end

  -- The tier, if any, that has no room for this process's check number `n` beside what it keeps for others.
  local function keeper(line, rooms, n)
    for _, t in ipairs(line.tiers) do
      local kept, cost = 0, tiers[t][4]
      for _, place in ipairs(line) do
        local lag = line.own[TURNS] + n - 1 - place[TURNS] - (now - place[SINCE] < PATIENCE and SLACK or 0)
        if place.rank ~= 0 then lag = place.rank < 0 and place[WAITING] or 0 end
        if lag > 0 and not place.is_passed then kept = kept + min(lag, place[WAITING]) * place[WAITING + t] end
      end
      if cost > 0 and rooms[t] - n * cost < kept then return t end
    end
  end

  local turns, line_of, kept_in = {}

  -- Of `asked` equal checks, `granted` have room. It returns how many have their turn too.
  function turns.take(base, asked, granted, rooms, is_locked)
    local lines, whole = {}
    line_of, kept_in = {}, nil
    for t = 1, #tiers do
      local line = is_part[t] == 0 and whole or read(KEYS[base + t])
      if is_part[t] == 0 then whole = line else lines[#lines + 1] = line end
      line_of[t], line.tiers[#line.tiers + 1] = line, t
    end
    lines[#lines + 1] = whole

    for _, line in ipairs(lines) do
      if line.own[WAITING] == 0 then join(line) end
      for _, place in ipairs(line) do place.is_passed = must_await_next_window(place, line, rooms) end
      for n = 1, #line > 0 and granted or 0 do
        local tier = keeper(line, rooms, n)
        if tier then granted, kept_in = n - 1, tier; break end
      end
    end

    -- A refused waiter takes a place in one line only, a part's before the whole key's. Otherwise two processes
    -- could each be kept the room that the other needs.
    local refuser = kept_in and line_of[kept_in]
    for _, line in ipairs(lines) do
      for _, t in ipairs(line.tiers) do
        if granted < asked and rooms[t] < (granted + 1) * tiers[t][4] then refuser = refuser or line end
      end
    end
    for _, tier in ipairs(tiers) do
      if is_locked or tier[4] > tier[3] then refuser = nil end
    end

    for _, line in ipairs(lines) do
      local own, waiting = line.own, behind[line.tiers[1]] + (line == refuser and stays or 0)
      if granted > 0 then
        own[TURNS], own[SINCE] = own[TURNS] + granted, now
        -- One that was passed stays a turn behind. With more, it would take whole windows to catch up.
        for _, place in ipairs(line) do
          if place.is_passed and place.rank == 0 then place[TURNS] = max(place[TURNS], own[TURNS] - 1) end
        end
      end
      local is_news = line == refuser or granted > 0
      if is_news and line.is_stored or line == refuser and waiting > 0 then write(line, waiting) end
    end
    return granted
  end

  -- Adds the fields of decision.rs's `Place` for each tier.
  function turns.report(out, n)
    for t, line in ipairs(line_of) do
      local own, ahead, moved = line.own, 0, line.own[SINCE]
      for _, place in ipairs(line) do
        moved = max(moved, place[SINCE])
        local is_ahead = place.rank < 0 or place.rank == 0 and place[TURNS] < own[TURNS]
        if is_ahead and place[WAITING] > 0 then ahead = ahead + 1 end
      end
      for _, number in ipairs({ t == kept_in and 1 or 0, own[WAITING], own[TURNS], #line, ahead, max(now - moved, 0) }) do
        out[n + 1], n = number, n + 1
      end
    end
    return n
  end

  -- Writes this process's place in the line of tier `t`. With no waiters behind, it gives the place up.
  function turns.place(base, t, turns_had)
    local line = read(KEYS[base + t])
    if line and (line.is_stored or behind[t] > 0) then
      line.own[TURNS] = max(line.own[TURNS], turns_had)
      write(line, behind[t])
    end
  end

  return turns, position
end
