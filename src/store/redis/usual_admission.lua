-- Admits a check of a lone period in place, if it changes nothing but the count. accounts.lua would give the same result at
-- several times the cost to Redis. account/bytes.rs gives the layout.
local call, sub, encode, decode = redis.call, string.sub, struct.pack, struct.unpack
local MARK_COUNT_AT, PAST_RESERVED_AT, STARTS_AT, UNITS_AT, WRITERS_AT, WRITER_BYTES, MARK_BYTES = 17, 113, 169, 201, 233, 72, 24

-- `room` is the highest count that is admitted and reaches no threshold.
return function(now, span, shown_max, cost, room, legacy_key, plan, stamps_at)
  -- It gives the account as the reply shows it, or nothing if it has written nothing.
  return function(base, nth, asked)
    local key = KEYS[base + 1]
    local bytes = call('GET', key)
    if not bytes or #bytes < WRITERS_AT + WRITER_BYTES - 1 then return end
    local writer, epoch, known_birth = decode('<ddd', plan, stamps_at + (nth - 1) * 32)
    local starts, ends, limit, legacy, units, reserved, birth, version = decode('<dddddddd', bytes, STARTS_AT)
    local added = asked * cost
    if birth ~= known_birth or now >= ends or limit ~= shown_max or units + legacy + added > room or added > room then return end
    if starts ~= span.starts or ends ~= span.ends or reserved ~= 0 or decode('<d', bytes, PAST_RESERVED_AT) ~= 0 then return end
    if tonumber(call('GET', KEYS[base + legacy_key]) or 0) ~= legacy then return end
    local marks_at = #bytes + 1 - decode('<d', bytes, MARK_COUNT_AT) * MARK_BYTES
    for at = WRITERS_AT, marks_at - WRITER_BYTES, WRITER_BYTES do
      local id, joined, own_epoch, _, own_units, own_reserved, past_units, past_reserved, job_writes = decode('<ddddddddd', bytes, at)
      if id == writer and own_epoch == epoch then
        local changed = encode('<ddddddddddddd', units + added, 0, birth, version + asked,
          id, joined, epoch, now, own_units + added, own_reserved, past_units, past_reserved, job_writes)
        call('SETRANGE', key, '200', at == WRITERS_AT and changed or changed .. sub(bytes, WRITERS_AT, at - 1))
        return sub(bytes, 1, UNITS_AT - 1) .. changed .. sub(bytes, marks_at)
      end
    end
  end
end
