-- GCRA in one string: the time, the tokens spent, the credit towards the next one, and the rate.
local LONGEST_WAIT = 1e15
local spent, credit, rate

local function restore(tokens, part)
  credit = credit + part
  if credit >= window then tokens, credit = tokens + 1, credit - window end
  spent = spent - tokens
  if spent <= 0 then spent, credit, rate = 0, 0, 0 end
end

local function open(key)
  spent, credit, rate = 0, 0, 0
  local stored = call('GET', key)
  if not stored then return 0 end
  if #stored ~= 32 then error(FOREIGN) end
  local at
  at, spent, credit, rate = decode('>dddd', stored)
  if now > at then restore(muldiv(now - at, rate, window)) end
  return spent
end

local function save(key)
  if spent == 0 then return call('DEL', key) end
  local whole_in, rest = muldiv(spent, window, rate)
  whole_in = whole_in - floor((credit - rest) / rate)
  if whole_in > LONGEST_WAIT then whole_in = LONGEST_WAIT end
  call('SET', key, encode('>dddd', now, spent, credit, rate), 'PX', format('%d', whole_in))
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
