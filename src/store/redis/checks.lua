-- Runs a batch of checks whose policies have one shape. batch.lua gives the same results, at up to twice the cost to Redis.
-- codec.rs gives the layout of the arguments and the reply.
--
-- shape.rs repeats the lines between EACH_TIER and its END for each tier, and pastes in that algorithm's own code.

-- Time is Redis's, read once, so processes with wrong clocks agree.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local out, written, done, undo, faults = { now, 0 }, 1, 0, nil, nil
-- Where the present run starts in the plan, and how many entries come before it.
local run_at, before = 1, 0

-- Goes on after the entries that are `done`.
local function check(now, out)
  local STALE, REFUSED = -1, -3
  local keys, plan, repeats, position, last, n = KEYS, ARGV[1], ARGV[2], run_at, before, written
  while position <= #plan do
    run_at, before = position, last
    local entries, base, key_count, process, starts, ends
    entries, base, key_count, process, starts, ends, position = struct.unpack('<dddddd', plan, position)
    base, last = base + (done - last) * key_count, last + entries
    EACH_TIER
      local window, cost, max, capacity
      window, cost, max, capacity, position = struct.unpack('<dddd', plan, position)
      PREPARE
    END

    function undo()
      EACH_TIER
        local key, units, refused_cost = KEYS[base + TIER], 0, nil
        UNDO
      END
    end

    for entry = done + 1, last do
      if now < starts or now >= ends then
        out[n + 1], n = STALE, n + 1
      else
        local asked = repeats and string.byte(repeats, entry) or 1
        local granted, has_shares = asked, nil
        EACH_TIER
          do
            local key, units = keys[base + TIER], granted * cost
            OPEN
            local room = capacity - (USED)
            if room < asked * cost then granted = math.min(granted, room < 0 and 0 or math.floor(room / cost)) end
          end
        END
        if granted < asked then
          out[n + 1], out[n + 2], n = REFUSED, granted, n + 2
          -- A key after the tiers' is the marker of shares.
          if key_count > TIERS then has_shares = require('shares')(process).are_elsewhere(keys[base + key_count]) and 1 or 0 end
        end
        EACH_TIER
          do
            local key, units, refused_cost = keys[base + TIER], granted * cost, granted < asked and cost
            CLOSE
            REPORT
          end
        END
        if has_shares then out[n + 1], n = has_shares, n + 1 end
      end
      base, written, done = base + key_count, n, entry
    end
  end
end

-- A script does not roll back, so a failed entry returns what it took, and the batch goes on without it.
local FAILED = -2
local ok, fault = pcall(check, now, out)
while not ok do
  assert(done < #KEYS, fault)
  pcall(undo)
  out[written + 1], written, done, faults = FAILED, written + 1, done + 1, faults or {}
  faults[#faults + 1] = type(fault) == 'table' and fault.err or tostring(fault)
  ok, fault = pcall(check, now, out)
end

local numbers = struct.pack(written == 2 and '<dd' or '<' .. string.rep('d', written), unpack(out, 1, written))
return faults and { numbers, unpack(faults) } or numbers
