-- GCRA in one string: the time, the tokens spent, the credit towards the next one, the rate, and the expiry.
local call, encode, decode = redis.call, struct.pack, struct.unpack
local LONGEST_WAIT = 1000000000000000

return function(now, window, max)
  local spent, credit, rate, expires, divide

  local function open(key)
    local stored, at = call('GET', key), now
    spent, credit, rate, expires = 0, 0, 0, 0
    if stored then
      if #stored ~= 40 then error(require('foreign')) end
      at, spent, credit, rate, expires = decode('>ddddd', stored)
      local sum = at + spent + credit + rate + expires
      if sum % 1 ~= 0 or sum > 2 ^ 53 then error(require('foreign')) end
    end
    local gained = now > at and (now - at) * rate or 0
    if credit + gained < window then
      credit = credit + gained
    elseif gained >= (spent + 1) * window then
      spent, credit, rate = 0, 0, 0
    else
      divide = divide or require('muldiv')
      local tokens, part = divide(now - at, rate, window)
      spent, credit = spent - tokens - (credit + part >= window and 1 or 0), (credit + part) % window
      if spent <= 0 then spent, credit, rate = 0, 0, 0 end
    end
    return spent
  end

  local function close(key, units)
    if units > 0 then
      spent, rate = spent + units, max
      -- Never less than the time until the bucket is whole. The key is given a window more than that, so that most
      -- checks can write in place, which costs Redis a third of a SET with a TTL.
      local whole_in = spent * window / rate + 1
      if whole_in > LONGEST_WAIT then whole_in = LONGEST_WAIT end
      if now + whole_in <= expires then
        call('SETRANGE', key, '0', encode('>dddd', now, spent, credit, rate))
      else
        local ttl = math.floor(whole_in) + window
        call('SET', key, encode('>ddddd', now, spent, credit, rate, now + ttl), 'PX', string.format('%d', ttl))
      end
    end
    return spent, credit, rate
  end

  local function refund(key, units, ends)
    if ends <= now or open(key) == 0 then return false end
    local tokens, part = require('muldiv')(ends - now, rate, window)
    if tokens >= units then tokens, part = units, 0 end
    spent, credit = spent - tokens - (credit + part >= window and 1 or 0), (credit + part) % window
    if spent > 0 then call('SETRANGE', key, '0', encode('>dddd', now, spent, credit, rate)) else call('DEL', key) end
    return true
  end

  return open, close, refund
end
