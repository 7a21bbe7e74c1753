-- A call that was judged by a stale copy of the rules runs only if they have not changed. Its last key is their version's.
if ARGV[3] and (redis.pcall('GET', KEYS[#KEYS]) or '') ~= ARGV[3] then return redis.status_reply('OLDRULES') end
