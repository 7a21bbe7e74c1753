-- One string: the count, and the end of its window.
local call, encode, decode = redis.call, struct.pack, struct.unpack

return function(now, window)
  local count, ends, ttl

  local function open(key)
    local stored = call('GET', key)
    if stored then
      if #stored ~= 16 then error(require('foreign')) end
      count, ends = decode('>dd', stored)
      if (count + ends) % 1 ~= 0 or count < 1 or count + ends > 2 ^ 53 then error(require('foreign')) end
    end
    if not stored or ends <= now then count, ends = 0, 0 end
    return count
  end

  local function close(key, units)
    count = count + units
    if units ~= 0 and ends > 0 then
      call('SETRANGE', key, '0', encode('>d', count))
    elseif units ~= 0 then
      ends, ttl = now + window, ttl or string.format('%d', window)
      call('SET', key, encode('>dd', count, ends), 'PX', ttl)
    end
    return count, ends
  end

  local function refund(key, units, charge_ends)
    if open(key) == 0 or ends ~= charge_ends then return false end
    if units < count then close(key, -units) else call('DEL', key) end
    return true
  end

  return open, close, refund
end
