-- A sorted set of the holds' ids, each scored by when it ends. The tier's window is their ttl.
local call, format = redis.call, string.format

return function(now, ttl, _, _, hold)
  local id, stamp, count = format('%d', hold), format('%d', now), 0

  local function open(key)
    count = call('ZCOUNT', key, '(' .. stamp, '+inf')
    return count
  end

  -- A hold that has lapsed comes back, since its work is still going on. Like release, it is true for such a hold.
  local function keep(key)
    -- Asked first, so that an ACL without it leaves no key behind that never expires.
    local lives_for = call('PTTL', key)
    local is_new = call('ZADD', key, format('%d', now + ttl), id) == 1
    if lives_for < ttl then call('PEXPIRE', key, format('%d', ttl)) end
    call('ZREMRANGEBYSCORE', key, '-inf', stamp)
    return is_new
  end

  local function close(key, units)
    if units > 0 then keep(key) end
    return count + units
  end

  local function release(key)
    return call('ZREM', key, id) == 0
  end

  return open, close, release, keep
end
