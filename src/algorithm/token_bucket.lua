-- GCRA in one string: the time, the tokens spent, the credit towards the next one, the rate, and the expiry.
local call, floor, format, encode, decode = redis.call, math.floor, string.format, struct.pack, struct.unpack
local muldiv = require('muldiv')
local LONGEST_WAIT = 1000000000000000

return function(now, window, max)
  local spent, credit, rate, expires

  local function restore(tokens, part)
    credit = credit + part
    if credit >= window then tokens, credit = tokens + 1, credit - window end
    spent = spent - tokens
    if spent <= 0 then spent, credit, rate = 0, 0, 0 end
  end

  local function open(key)
    spent, credit, rate, expires = 0, 0, 0, 0
    local stored = call('GET', key)
    if not stored then return 0 end
    if #stored ~= 40 then error(require('foreign')) end
    local at
    at, spent, credit, rate, expires = decode('>ddddd', stored)
    local sum = at + spent + credit + rate + expires
    if sum % 1 ~= 0 or sum > 2 ^ 53 then error(require('foreign')) end
    local gained = now > at and (now - at) * rate or 0
    if credit + gained < window then credit = credit + gained else restore(muldiv(now - at, rate, window)) end
    return spent
  end

  local function save(key)
    if spent == 0 then return call('DEL', key) end
    -- Never less than the time until the bucket is whole. The key is given a window more than that, so that most
    -- checks can write in place, which costs Redis a third of a SET with a TTL.
    local whole_in = spent * window / rate + 1
    if whole_in > LONGEST_WAIT then whole_in = LONGEST_WAIT end
    if now + whole_in <= expires then
      return call('SETRANGE', key, '0', encode('>ddddd', now, spent, credit, rate, expires))
    end
    local ttl = floor(whole_in) + window
    call('SET', key, encode('>ddddd', now, spent, credit, rate, now + ttl), 'PX', format('%d', ttl))
  end

  local function close(key, units)
    if units > 0 then
      spent, rate = spent + units, max
      save(key)
    end
    return spent, credit, rate
  end

  local function refund(key, units, ends)
    if ends <= now or open(key) == 0 then return false end
    local tokens, part = muldiv(ends - now, rate, window)
    if tokens >= units then tokens, part = units, 0 end
    restore(tokens, part)
    save(key)
    return true
  end

  return open, close, refund
end
