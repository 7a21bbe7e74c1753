-- Finds or deletes the keys of one client that have its hash tag. Only the app could name a period's key, or a part's.
--
-- KEYS[1] routes the call. ARGV is "scan", a cursor and a pattern, or "delete" with that key as KEYS[2].
if ARGV[1] == 'delete' then return tostring(redis.call('DEL', KEYS[2])) end

local cursor, keys = unpack(redis.call('SCAN', ARGV[2], 'MATCH', ARGV[3], 'COUNT', 1000))
local lines = { cursor }
for place, key in ipairs(keys) do
  local count, ttl = redis.pcall('GET', key), redis.pcall('PTTL', key)
  count = type(count) == 'string' and count:match('^%d+$') or ''
  lines[place + 1] = count .. '\t' .. (type(ttl) == 'number' and string.format('%d', ttl) or '') .. '\t' .. key
end
return table.concat(lines, '\n')
