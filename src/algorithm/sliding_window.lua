-- Two weighted counters in one string: the bucket, the previous count and the current count.
local call, encode, decode = redis.call, struct.pack, struct.unpack

return function(now, window)
  local left = window - now % window
  local bucket = (now + left) / window - 1
  local previous, current, both_windows, divide

  local function open(key)
    local stored, share, rest = call('GET', key), 0, 0
    previous, current = 0, 0
    if stored then
      if #stored ~= 24 then error(require('foreign')) end
      local at, before, during = decode('>ddd', stored)
      local sum = at + before + during
      if sum % 1 ~= 0 or sum > 2 ^ 53 then error(require('foreign')) end
      if at >= bucket then
        previous, current = before, during
      elseif at == bucket - 1 then
        previous = during
      end
    end
    if previous > 0 then
      divide = divide or require('muldiv')
      share, rest = divide(previous, left, window)
    end
    return current + (rest > 0 and share + 1 or share)
  end

  local function close(key, units)
    -- A key with a count for this window has its TTL already. Writing in place costs Redis a third of a SET with a TTL.
    if units > 0 and current > 0 then
      call('SETRANGE', key, '0', encode('>ddd', bucket, previous, current + units))
    elseif units > 0 then
      both_windows = both_windows or string.format('%d', left + window)
      call('SET', key, encode('>ddd', bucket, previous, units), 'PX', both_windows)
    end
    current = current + units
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
    if previous + current == 0 then
      call('DEL', key)
    else
      call('SET', key, encode('>ddd', bucket, previous, current), 'PX', string.format('%d', current > 0 and left + window or left))
    end
    return true
  end

  return open, close, refund
end
