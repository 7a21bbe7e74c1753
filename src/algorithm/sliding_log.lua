-- A list with the time of every admitted unit, oldest first.
--
-- The key lives until two windows after its oldest entry, at least. That is past the end of any entry that is
-- added while the oldest counts, so the TTL needs setting only when the oldest changes.
--
-- `unpack` fails at 8,000 values, so a large cost is pushed in pieces.
local PIECE = 1000
local LONGEST_LOG = 20000
local EARLIEST_CHARGE = 50
local call, format = redis.call, string.format

return function(now, window, _, capacity)
  local cutoff, stamp = now - window, format('%d', now)
  local length, expired, pushed, oldest, ttl = 0, 0, false, now, nil

  local function open(key, units)
    -- A lone unit is pushed at once, which returns the length too, and is popped if it is refused.
    length, expired, pushed = 0, 0, false
    length = units == 1 and call('RPUSH', key, stamp) - 1 or call('LLEN', key)
    pushed = units == 1
    oldest = length == 0 and now or call('LINDEX', key, '0') + 0
    if oldest <= cutoff then
      -- Few entries expire between two checks, so the search widens from the front before it halves.
      expired, oldest = 1, now
      local live = length
      while expired < live do
        local middle = math.min(2 * expired - 1, math.floor((expired + live) / 2))
        local time = call('LINDEX', key, middle) + 0
        if time > cutoff then live, oldest = middle, time else expired = middle + 1 end
      end
    end
    return length - expired
  end

  local function close(key, units, refused_cost)
    local count, newest, blocker, was_pushed = length - expired + units, now, 0, pushed
    pushed = false
    if units > 0 then
      -- Pushing comes first: while its slot migrates, a list that was emptied cannot be written again.
      if not was_pushed then
        local stamps = {}
        for i = 1, math.min(units, PIECE) do stamps[i] = stamp end
        for sent = 0, units - 1, PIECE do call('RPUSH', key, unpack(stamps, 1, math.min(units - sent, PIECE))) end
      end
      if count > LONGEST_LOG then expired = expired + count - LONGEST_LOG end
      if expired > 0 then call('LTRIM', key, expired, '-1') end
      if expired > 0 or length == 0 then
        ttl = ttl or format('%d', 2 * window)
        call('PEXPIRE', key, ttl)
      end
    else
      if was_pushed then call('RPOP', key) end
      if count > 0 then newest = call('LINDEX', key, '-1') + 0 end
    end
    local place = refused_cost and count + refused_cost - capacity or 0
    if place > 0 and place <= count then blocker = call('LINDEX', key, place - 1 - count) + 0 end
    return count, oldest, newest, blocker
  end

  -- For entries that are not found at their own time. sliding_log.rs says why.
  local function remove_near(key, units, time)
    local length, removed = call('LLEN', key), 0
    local first, past = 0, length
    while first < past do
      local middle = math.floor((first + past) / 2)
      if call('LINDEX', key, middle) + 0 < math.max(time - EARLIEST_CHARGE, cutoff + 1) then first = middle + 1 else past = middle end
    end
    while removed < units and first + removed < length do
      removed = removed + call('LREM', key, removed - units, call('LINDEX', key, first))
    end
    return removed
  end

  local function refund(key, units, ends)
    if ends <= now then return false end
    local removed = call('LREM', key, -units, format('%d', ends - window))
    if removed < units then removed = removed + remove_near(key, units - removed, ends - window) end
    if removed == 0 then return false end
    -- The list may be gone, and while its slot migrates it is an error to touch it then.
    redis.pcall('PEXPIRE', key, format('%d', 2 * window))
    return true
  end

  return open, close, refund
end
