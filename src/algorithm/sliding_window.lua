-- Two weighted counters in one string: the bucket, the previous count and the current count.
local call, floor, format, encode, decode = redis.call, math.floor, string.format, struct.pack, struct.unpack
local muldiv = require('muldiv')

return function(now, window)
  local bucket, left = floor(now / window), window - now % window
  local previous, current, both_windows, ttl_holds

  local function open(key)
    previous, current, ttl_holds = 0, 0, false
    local stored = call('GET', key)
    if not stored then return 0 end
    if #stored ~= 24 then error(require('foreign')) end
    local at, before, during = decode('>ddd', stored)
    local sum = at + before + during
    if sum % 1 ~= 0 or sum > 2 ^ 53 then error(require('foreign')) end
    if at >= bucket then
      previous, current, ttl_holds = before, during, during > 0
    elseif at == bucket - 1 then
      previous = during
    end
    if previous == 0 then return current end
    local share, rest = muldiv(previous, left, window)
    return current + (rest > 0 and share + 1 or share)
  end

  local function save(key)
    if previous + current == 0 then return call('DEL', key) end
    local value = encode('>ddd', bucket, previous, current)
    -- Writing in place costs Redis a third of a SET with a TTL.
    if ttl_holds and current > 0 then return call('SETRANGE', key, '0', value) end
    both_windows = both_windows or format('%d', left + window)
    call('SET', key, value, 'PX', current > 0 and both_windows or format('%d', left))
  end

  local function close(key, units)
    if units > 0 then
      current = current + units
      save(key)
    end
    return previous, current
  end

  local function refund(key, units, ends)
    open(key)
    if ends == now + left + window and current > 0 then
      current = math.max(current - units, 0)
    elseif ends == now + left and previous > 0 then
      previous = math.max(previous - units, 0)
    else
      return false
    end
    save(key)
    return true
  end

  return open, close, refund
end
