-- A lock is a string with the time at which it ends. lockout.rs says why it is kept past that. A lock that has taken a
-- step of a list is kept longer still, so the step follows, and then the time before which no other lock starts.
-- The end has half a millisecond added if a failure has started the lock.
local call, format, decode, max = redis.call, string.format, struct.unpack, math.max

return function(now, plan, position)
  -- `count` lengths follow, or none if this command may not start a lock.
  local kept_for, steps_kept_for, blocks_for, is_failure, count, lengths = decode('<ddddd', plan, position)
  -- `ends` is 0 if a refusal may start a lock.
  local ends, last_ends, step, is_by_failure

  local function read(key)
    local stored = call('GET', key) or 0
    local stored_ends, stored_step, kept_until = tonumber(stored), 0, math.huge
    if not stored_ends then stored_ends, stored_step, kept_until = string.match(stored, '^(%d+%.?5?) (%d) (%d+)$') end
    if not stored_ends then error(require('foreign')) end
    last_ends, is_by_failure = math.floor(stored_ends), stored_ends % 1 > 0
    ends = now < kept_until + 0 and last_ends or 0
    step = now < last_ends + steps_kept_for and stored_step + 0 or 0
    return ends
  end

  local function save(key, kept_until, suffix)
    local text, expires = format('%d', last_ends) .. suffix, kept_until
    if step > 0 then
      text, expires = format('%s %d %d', text, step, kept_until), max(kept_until, last_ends + steps_kept_for)
    end
    if expires > now then call('SET', key, text, 'PX', format('%d', expires - now)) else call('DEL', key) end
  end

  local function lock(key, span)
    ends, last_ends = now + span, now + span
    save(key, now + max(span, kept_for), is_failure == 1 and '.5' or '')
  end

  local function block(key)
    if now + blocks_for > ends or is_by_failure then lock(key, max(blocks_for, ends - now)) end
    return ends
  end

  local function refund(key)
    if read(key) > now and is_by_failure then
      last_ends, step = now, max(step - 1, 0)
      save(key, 0, '')
    end
  end

  local function after_checks(key, any_admitted, is_over)
    if is_over and count > 0 and (ends == 0 or any_admitted) then
      local place = math.min(step + 1, count)
      if count > 1 then step = place end
      lock(key, (decode('<d', plan, lengths + 8 * (place - 1))))
    elseif any_admitted and ends > 0 then
      ends = 0
      save(key, 0, '')
    end
    return ends, step
  end

  return read, block, after_checks, refund, lengths + 8 * count
end
