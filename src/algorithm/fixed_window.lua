-- The four steps of store/redis/plain.lua, in two halves, so that other tiers have their say in between.
local call, format = redis.call, string.format

return function(now, window)
  local left = window - now % window
  local ttl, count, taken

  local function open(key, units)
    taken = 0
    if units == 0 then
      count = (call('GET', key) or 0) + 0
    else
      count = units == 1 and call('INCR', key) or call('INCRBY', key, format('%d', units))
      taken = units
      if count == units then
        ttl = ttl or format('%d', left)
        call('PEXPIRE', key, ttl)
      end
    end
    if count < units then error(require('foreign')) end
    return count - units
  end

  local function lower(key, units)
    count, taken = math.max(count - units, 0), 0
    if count > 0 then call('DECRBY', key, format('%d', units)) else call('DEL', key) end
  end

  local function close(key, units)
    if units < taken then lower(key, taken - units) end
    return count
  end

  local function refund(key, units, ends)
    if ends ~= now + left or open(key, 0) == 0 then return false end
    lower(key, units)
    return true
  end

  return open, close, refund
end
