-- A call that was judged by a stale copy of the rules runs only if they have not changed. Its last three keys are theirs.
-- If the version's key was evicted, the list or the changes stand in for it, and match no copy.
if ARGV[3] then
  local try, last = redis.pcall, #KEYS
  local version = try('GET', KEYS[last - 2]) or try('GET', KEYS[last - 1]) or try('GET', KEYS[last]) or ''
  if version ~= ARGV[3] then return redis.status_reply('OLDRULES') end
end
