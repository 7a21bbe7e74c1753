-- Admits a check of a lone period in place, if it changes nothing but the count. accounts.lua would give the same result at
-- several times the cost to Redis. account/bytes.rs gives the layout's constants.
--
-- Lua hashes every byte of each string that it makes. So the reply has the account as it was read, and accounts.rs adds the charge.
local keys, call, sub, encode, decode, tonumber = KEYS, redis.call, string.sub, struct.pack, struct.unpack, tonumber
local PAST_RESERVED_AT, HAS_LEDGER_AT, UNITS_AT = PRESENT_AT - 8, BIRTH_AT - 7 * 8, BIRTH_AT - 2 * 8
local UNITS_OFFSET = string.format('%d', UNITS_AT - 1)

-- `room` is the highest count that is admitted and reaches no threshold.
return function(now, span, shown_max, has_ledger, cost, room, legacy_key, plan, stamps_at)
  local span_starts, span_ends = span.starts, span.ends

  -- It gives the account as it was read, and true if it has admitted the entry.
  return function(base, nth, asked)
    local key = keys[base + 1]
    local bytes = call('GET', key)
    if not bytes or #bytes < WRITERS_AT + WRITER_BYTES - 1 then return bytes end
    local writer, epoch, known_birth = decode('<ddd', plan, stamps_at + (nth - 1) * 32)
    local ledger, starts, ends, limit, legacy, units, reserved, birth, version, id, joined, own_epoch, _, own_units =
      decode('<dddddddddddddd', bytes, HAS_LEDGER_AT)
    local added = asked * cost
    local is_usual = birth == known_birth and starts == span_starts and ends == span_ends and limit == shown_max and ledger == has_ledger
      and added <= room and units + legacy + added <= room and reserved == 0 and decode('<d', bytes, PAST_RESERVED_AT) == 0
    if not is_usual then return bytes end
    local counted = call('GET', keys[base + legacy_key])
    if (not counted and 0 or tonumber(counted)) ~= legacy then return bytes end

    local at, marks_at = WRITERS_AT, nil
    while id ~= writer do
      at, marks_at = at + WRITER_BYTES, marks_at or #bytes + 1 - decode('<d', bytes, MARK_COUNT_AT) * MARK_BYTES
      if at + WRITER_BYTES > marks_at then return bytes end
      id, joined, own_epoch, _, own_units = decode('<ddddd', bytes, at)
    end
    if own_epoch ~= epoch then return bytes end
    local changed = encode('<ddddddddd', units + added, 0, birth, version + asked, id, joined, epoch, now, own_units + added)
    -- The writer moves to the front, and the reply leaves out the others.
    if marks_at then
      local own = sub(bytes, at, at + WRITER_BYTES - 1)
      changed = changed .. sub(own, 5 * 8 + 1) .. sub(bytes, WRITERS_AT, at - 1)
      bytes = sub(bytes, 1, WRITERS_AT - 1) .. own .. sub(bytes, marks_at)
    end
    call('SETRANGE', key, UNITS_OFFSET, changed)
    return bytes, true
  end
end
