-- A lock is a string with the time at which it ends. lockout.rs says why it is kept past that.
local call, format = redis.call, string.format

return function(now, lockout, kept_for)
  local function lock(key, span)
    call('SET', key, format('%d', now + span), 'PX', format('%d', math.max(span, kept_for)))
    return now + span
  end

  local function read(key)
    return (call('GET', key) or 0) + 0
  end

  local function after_checks(key, ends, any_admitted, any_refused)
    if any_refused and (ends == 0 or any_admitted) then return lock(key, lockout) end
    if any_refused or ends == 0 then return ends end
    call('DEL', key)
    return 0
  end

  local function block(key, ends, span)
    return now + span > ends and lock(key, span) or ends
  end

  return read, after_checks, block
end
