-- The four steps of Cooper's page. The first is the key, cooper:rl:{identifier}:{window_bucket}.
local call = redis.call

return function(now, window)
  local count, taken, ttl = 0, 0, nil

  local function open(key, units)
    taken = 0
    if units == 0 then
      count = (call('GET', key) or 0) + 0
    else
      -- Step 2: increment.
      count = units == 1 and call('INCR', key) or call('INCRBY', key, string.format('%d', units))
      taken = units
      -- Step 3: the first increment sets the TTL, so the key ends with its window.
      if count == units then
        ttl = ttl or string.format('%d', window - now % window)
        call('PEXPIRE', key, ttl)
      end
    end
    if count < units then error(require('foreign')) end
    return count - units
  end

  -- Step 4: what went over max is refused, and takes its increment back.
  local function close(key, units)
    local back = taken - units
    taken = 0
    if back > 0 then
      count = math.max(count - back, 0)
      if count > 0 then call('DECRBY', key, string.format('%d', back)) else call('DEL', key) end
    end
    return count
  end

  local function refund(key, units, ends)
    if ends ~= now - now % window + window or open(key, 0) == 0 then return false end
    taken = units
    close(key, 0)
    return true
  end

  return open, close, refund
end
