-- Finds one client's keys, or reads or deletes format 3's count of a period. Only the app could name that key, or a part's.
--
-- For "scan", KEYS[1] only routes the call. ARGV goes on with a cursor, a pattern, and the length of the prefix. The
-- reply is the next cursor, and a line for each key, without its prefix.
if ARGV[1] == 'scan' then
  local cursor, keys = unpack(redis.call('SCAN', ARGV[2], 'MATCH', ARGV[3], 'COUNT', 1000))
  local lines = { cursor }
  for place, key in ipairs(keys) do lines[place + 1] = key:sub(ARGV[4] + 1) end
  return table.concat(lines, '\n')
end

-- For "read" and "delete", KEYS[1] is the count's key. The reply is its count and its TTL, a line each, as far as it
-- has them afterwards.
if ARGV[1] == 'delete' then
  redis.call('DEL', KEYS[1])
  return ''
end
local count, ttl = redis.pcall('GET', KEYS[1]), redis.pcall('PTTL', KEYS[1])
if type(count) == 'table' and not count.err:find('WRONGTYPE') then return count end
return (type(count) == 'string' and count:match('^%d+$') or '') .. '\n' .. (type(ttl) == 'number' and string.format('%d', ttl) or '')
