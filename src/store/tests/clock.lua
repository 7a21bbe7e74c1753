-- Goes before the product's script. Time is the last argument, and keys expire by it and not by Redis's.
local real, fake_now = redis, tonumber(table.remove(ARGV))

for _, key in ipairs(KEYS) do
  if tonumber(real.call('HGET', 'expiries', key) or math.huge) <= fake_now then
    real.call('DEL', key)
    real.call('HDEL', 'expiries', key)
  end
end

local function expire(key, ttl)
  assert(string.match(ttl, '^[1-9]%d*$'), 'Redis would not take this TTL')
  return real.call('HSET', 'expiries', key, string.format('%d', fake_now + ttl))
end

local redis = {}
function redis.call(command, key, ...)
  local arguments = { ... }
  if command == 'TIME' then return { tostring(math.floor(fake_now / 1000)), tostring(fake_now % 1000 * 1000) } end
  if command == 'PEXPIRE' then return expire(key, arguments[1]) end
  if command == 'PTTL' then return real.call('EXISTS', key) == 0 and -2 or real.call('HGET', 'expiries', key) - fake_now end
  if command == 'DEL' then real.call('HDEL', 'expiries', key, ...) end
  if command ~= 'SET' then return real.call(command, key, ...) end
  assert(arguments[2] == 'PX', 'a key was set without a TTL')
  if arguments[4] == 'NX' and real.call('EXISTS', key) == 1 then return false end
  expire(key, arguments[3])
  return real.call('SET', key, arguments[1])
end
redis.pcall = redis.call
