-- Runs a batch of checks of one fixed window each: the four steps of Cooper's page. batch.lua would give the
-- same results at twice the cost to Redis. codec.rs gives the layout of the arguments and the reply.
local try, type, format, byte, decode = redis.pcall, type, string.format, string.byte, struct.unpack
local keys, plan, repeats = KEYS, ARGV[1], ARGV[2]
local STALE, FAILED, REFUSED = -1, -2, -3

-- Time is Redis's, read once, so processes with wrong clocks agree.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local _, first_key, process, position = decode('<ddd', plan)
local out, written, faults, last, next_key = { now }, 1, nil, 0, first_key + 1

while position <= #plan do
  local first, entries, cost, max, key_count, starts, ends, ttl = last + 1
  entries, cost, max, key_count, starts, ends, position = decode('<dddddd', plan, position)
  last = last + entries
  local stale = now < starts or now >= ends

  for entry = first, last do
    -- Step 1: the key is cooper:rl:{identifier}:{window_bucket}.
    local key, asked = keys[next_key], repeats and byte(repeats, entry) or 1
    next_key = next_key + key_count
    local units = asked * cost
    -- Step 2: increment.
    local count = stale or units == 1 and try('INCR', key) or try('INCRBY', key, format('%d', units))
    -- Step 3: the first increment sets the TTL, so the key ends with its window.
    if count == units then
      ttl = ttl or format('%d', ends - now)
      local set = try('PEXPIRE', key, ttl)
      if set ~= 1 then count = set; try('DEL', key) end
    end
    -- Step 4: what went over max is refused, and takes its increment back.
    local counted, granted = type(count) == 'number' and count >= units, asked
    if counted and count > max then
      granted = math.max(math.floor((max - count + units) / cost), 0)
      local back = units - granted * cost
      count = back < count and try('DECRBY', key, format('%d', back)) or try('DEL', key) == 1 and 0
      counted = type(count) == 'number'
    end

    written = written + 1
    if counted and granted == asked then
      out[written] = count
    elseif counted then
      out[written], out[written + 1], out[written + 2], written = REFUSED, granted, count, written + 2
      -- A second key is the marker of algorithm/shares.lua.
      if key_count > 1 then
        local holder = try('GET', keys[next_key - 1])
        out[written + 1], written = holder and holder ~= format('0e%d', process) and 1 or 0, written + 1
      end
    elseif stale then
      out[written] = STALE
    else
      out[written], faults = FAILED, faults or {}
      faults[#faults + 1] = type(count) == 'table' and count.err or 'WRONGTYPE the key holds a count below zero'
    end
  end
end

local numbers = struct.pack('<' .. string.rep('d', written), unpack(out, 1, written))
return faults and { numbers, unpack(faults) } or numbers
