-- Runs a batch of any commands under any policies, for what checks.lua does not. codec.rs gives the layout of the arguments and the reply.
--
-- An algorithm gives three functions for a tier. open(key, units) returns what was used before, and
-- close(key, units, refused_cost) charges the units that every tier had room for and returns the usage.
-- give_back(key, units, ends) returns a charge or ends a hold. Holds have a fourth, renew(key).
--
-- script.rs puts the commands' numbers before this: ACQUIRE, PEEK and so on.
local floor, byte, decode = math.floor, string.byte, struct.unpack
local keys, plan, repeats = KEYS, ARGV[1], ARGV[2]
local UNTOUCHED, FIXED_WINDOW, SLIDING_WINDOW, SLIDING_LOG, TOKEN_BUCKET, CONCURRENT, PERIOD = 0, 1, 2, 3, 4, 5, 6
local FIRST_REQUEST_WINDOW = 7
local STALE, FAILED, REFUSED, OLD_STAMP, IN_PLACE = -1, -2, -3, -4, -5

-- Time is Redis's, read once, so processes with wrong clocks agree.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local named, first_key, process, position = decode('<ddd', plan)
local out, written, texts, texts_kept = { now }, 1, { '' }, 1
local entry, new_period = 0, nil

while position <= #plan do
  local command, entries, tier_count, key_count, has_lock, has_marker, has_lines, hold
  command, entries, tier_count, key_count, has_lock, has_marker, has_lines, hold, position =
    decode('<dddddddd', plan, position)
  local charges = command == ACQUIRE or command == SHARE
  local first_entry, last_entry = entry, entry + entries
  local tiers, stale, opened, periods = {}, false, 0, nil
  for t = 1, tier_count do
    local kind, window, cost, max, capacity, can_lock, surplus, ends
    kind, window, cost, max, capacity, can_lock, surplus, ends, position = decode('<dddddddd', plan, position)
    local open, close, give_back, renew
    if kind == PERIOD then
      local period
      new_period = new_period or require('accounts')
      open, close, period, position = new_period(now, command, t, cost, capacity > 0 and capacity or -1, entries, plan, position)
      periods, stale = periods or {}, stale or period.is_stale
      periods[#periods + 1] = period
    elseif kind ~= UNTOUCHED then
      local algorithm = kind == FIXED_WINDOW and require('fixed_window')
        or kind == SLIDING_WINDOW and require('sliding_window')
        or kind == SLIDING_LOG and require('sliding_log')
        or kind == TOKEN_BUCKET and require('token_bucket')
        or kind == FIRST_REQUEST_WINDOW and require('first_request_window')
        or kind == CONCURRENT and require('holds')
        or error('unknown algorithm')
      open, close, give_back, renew = algorithm(now, window, max, capacity, hold)
    end
    -- A list, since that is quicker to read than named fields: open, close, the capacity, the cost, what is charged,
    -- and whether a refusal by it can start a lock. `max: 0` refuses even a free check.
    tiers[t] = { open, close, capacity > 0 and capacity or -1, cost, charges and cost or 0, can_lock > 0 }
    if has_lines > 0 then tiers[t].is_fixed = kind == FIXED_WINDOW or kind == FIRST_REQUEST_WINDOW or kind == PERIOD end
    if command >= SETTLE then
      local tier = tiers[t]
      tier.give_back, tier.renew, tier.surplus, tier.ends = give_back, renew, surplus, ends
    end
    stale = stale or kind == FIXED_WINDOW and floor(named / window) ~= floor(now / window)
  end
  stale = stale and command ~= PLACE and command ~= RENEW and command ~= RELEASE

  local share, held, clears_lock, line_tier, turns_had
  if command == SHARE then share, held, position = decode('<dd', plan, position) end
  if command == PLACE then line_tier, turns_had, position = decode('<dd', plan, position) end
  if command == RESET then
    clears_lock, position = decode('<d', plan, position)
    for _, tier in ipairs(tiers) do tier.is_cleared, position = decode('<d', plan, position) end
  end

  -- After its tiers' keys an entry has its lock, its marker, its lines and its periods' other keys, as far as it has any.
  local lock_key, marker_key = tier_count + has_lock, tier_count + has_lock + has_marker
  local read_lock, block, lock_after_checks, lock_after_refund
  if has_lock > 0 then read_lock, block, lock_after_checks, lock_after_refund, position = require('lockout')(now, plan, position) end
  local shares, turns = has_marker > 0 and require('shares')(process), false
  if has_lines > 0 then turns, position = require('turns')(now, process, tiers, plan, position) end
  local rooms = (share or turns) and {}

  local function finish_entry(status)
    out[written + 1], written = status, written + 1
    entry, first_key = entry + 1, first_key + key_count
  end

  -- True if the entry must be sent back unwritten.
  local function load_accounts()
    for _, period in ipairs(periods) do
      if period.load(first_key, entry - first_entry + 1) then return true end
    end
  end

  local function store_accounts(admitted)
    for _, period in ipairs(periods) do texts[#texts + 1] = period.store(first_key, admitted) end
    texts_kept = #texts
  end

  local function check(up_to)
    -- Locals are quicker than upvalues, and this loop is most of what a batch costs.
    local keys, out, tiers, tier_count, base, n = keys, out, tiers, tier_count, first_key, written
    for e = entry + 1, up_to or last_entry do
      if periods and load_accounts() then return finish_entry(OLD_STAMP) end
      local asked = share or repeats and byte(repeats, e) or 1
      local granted, ends, within_rate = asked, nil, asked
      if read_lock then
        ends = read_lock(keys[base + lock_key])
        if command == BLOCK then ends = block(keys[base + lock_key]) end
        if ends > now then granted = 0 end
      end
      for t = 1, tier_count do
        local tier = tiers[t]
        opened = t
        local room = tier[3] - tier[1](keys[base + t], granted * tier[5])
        if rooms then rooms[t] = room end
        if room < asked * tier[4] then
          local fit = room < 0 and 0 or floor(room / tier[4])
          if fit < granted then granted = fit end
          if fit < within_rate and tier[6] then within_rate = fit end
        end
      end
      if share then granted = shares.take(keys[base + marker_key], granted, held, rooms) end
      if turns then granted = turns.take(base + marker_key, asked, granted, rooms, ends and ends > now) end
      local asks_of_shares = shares and not share and granted < asked
      local has_shares = asks_of_shares and shares.are_elsewhere(keys[base + marker_key])
      opened = 0
      if granted < asked then out[n + 1], out[n + 2], n = REFUSED, granted, n + 2 end
      for t = 1, tier_count do
        local tier = tiers[t]
        local a, b, c, d = tier[2](keys[base + t], granted * tier[5], granted < asked and tier[4])
        n = n + 1
        out[n] = a
        if b then out[n + 1], n = b, n + 1 end
        if c then out[n + 1], n = c, n + 1 end
        if d then out[n + 1], n = d, n + 1 end
      end
      if ends then
        local is_over = granted < asked and within_rate == granted and not has_shares
        out[n + 1], out[n + 2] = lock_after_checks(keys[base + lock_key], charges and granted > 0, is_over)
        n = n + 2
      end
      if asks_of_shares then out[n + 1], n = has_shares and 1 or 0, n + 1 end
      if turns then n = turns.report(out, n) end
      if periods then store_accounts(command == ACQUIRE and granted or 0) end
      base = base + key_count
      entry, first_key, written = e, base, n
    end
  end

  local function check_lone_period()
    local period, admit = periods[1], periods[1].admit
    for e = entry + 1, last_entry do
      local bytes, is_admitted = admit(first_key, e - first_entry, repeats and byte(repeats, e) or 1)
      if is_admitted then
        texts[texts_kept + 1], texts_kept = bytes, texts_kept + 1
        finish_entry(IN_PLACE)
      else
        period.bytes = bytes
        check(e)
      end
    end
  end

  local function change(name)
    local apply = require('changes')[name]
    return function()
      local returned, charged = false, false
      if periods then load_accounts() end
      for t, tier in ipairs(tiers) do
        local gave, took = apply(tier, keys[first_key + t])
        returned, charged = returned or gave, charged or took
      end
      if returned and command == SETTLE and read_lock then lock_after_refund(keys[first_key + lock_key]) end
      if clears_lock == 1 and read_lock then redis.call('DEL', keys[first_key + lock_key]) end
      if periods then store_accounts(0) end
      finish_entry((returned and 1 or 0) + (charged and 2 or 0))
    end
  end

  local run = stale and function() finish_entry(STALE) end
    or periods and periods[1].admit and marker_key + has_lines == 1 and check_lone_period
    or (charges or command == PEEK or command == LOCK or command == BLOCK) and check
    or command == PLACE and function() turns.place(first_key + marker_key, line_tier, turns_had); finish_entry(0) end
    or command == SETTLE and change('settle')
    or command == RESET and change('reset')
    or command == RENEW and change('renew')
    or command == RELEASE and change('release')
    or error('unknown command')

  -- A script does not roll back, so a failed entry returns what it took, and the batch goes on without it.
  while entry < last_entry do
    local ok, fault = pcall(run)
    if not ok then
      for t = 1, opened do pcall(tiers[t][2], keys[first_key + t], 0) end
      opened = 0
      for place = #texts, texts_kept + 1, -1 do texts[place] = nil end
      texts[#texts + 1] = type(fault) == 'table' and fault.err or tostring(fault)
      texts_kept = #texts
      finish_entry(FAILED)
    end
  end
end

texts[1] = struct.pack('<' .. string.rep('d', written), unpack(out, 1, written))
return #texts > 1 and texts or texts[1]
