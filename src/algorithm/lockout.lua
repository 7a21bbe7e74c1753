-- A lock is a string with the time at which it ends. lockout.rs says why it is kept past that.
local call, format = redis.call, string.format

return function(now, kept_for)
  local function lock(key, span)
    call('SET', key, format('%d', now + span), 'PX', format('%d', math.max(span, kept_for)))
    return now + span
  end

  local function read(key)
    return (call('GET', key) or 0) + 0
  end

  -- `span` is 0 unless a check was refused, and may start a lock.
  local function after_checks(key, ends, any_admitted, span)
    if span > 0 and (ends == 0 or any_admitted) then return lock(key, span) end
    if not any_admitted or ends == 0 then return ends end
    call('DEL', key)
    return 0
  end

  local function block(key, ends, span)
    return now + span > ends and lock(key, span) or ends
  end

  return read, after_checks, block
end
