-- A list with the time of every admitted unit, oldest first.
-- `unpack` fails at 8,000 values, so a large cost is pushed in pieces.
local PIECE = 1000
local cutoff, stamp, ttl = now - window, format('%d', now), format('%d', window)
local length, expired

local function time_at(key, index)
  return call('LINDEX', key, index) + 0
end

local function open(key)
  length, expired = call('LLEN', key), 0
  if length == 0 or time_at(key, '0') > cutoff then return length end
  -- Few entries expire between two checks, so the search widens from the front before it halves.
  expired = 1
  local live = length
  while expired < live do
    local middle = math.min(2 * expired - 1, floor((expired + live) / 2))
    if time_at(key, middle) > cutoff then live = middle else expired = middle + 1 end
  end
  return length - expired
end

local function push(key, units)
  if units == 1 then return call('RPUSH', key, stamp) end
  local stamps = {}
  for i = 1, math.min(units, PIECE) do stamps[i] = stamp end
  for pushed = 0, units - 1, PIECE do
    call('RPUSH', key, unpack(stamps, 1, math.min(units - pushed, PIECE)))
  end
end

local function close(key, units, refused_cost)
  local count, newest, blocker = length - expired + units, now, 0
  if units > 0 then
    -- Pushing comes first: while its slot migrates, a list that was emptied cannot be written again.
    push(key, units)
    if expired > 0 then call('LTRIM', key, expired, '-1') end
    call('PEXPIRE', key, ttl)
  elseif count > 0 then
    newest = time_at(key, '-1')
  end
  local place = refused_cost and count + refused_cost - capacity or 0
  if place > 0 and place <= count then blocker = time_at(key, place - 1 - count) end
  return count, newest, blocker
end

local function refund(key, units, ends)
  return ends > now and call('LREM', key, -units, format('%d', ends - window)) > 0
end

return open, close, refund
