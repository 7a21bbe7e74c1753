-- Runs one batch. script.rs writes the arguments and reads the reply.
--
-- ARGV[1] is the time by which the caller named the buckets, then runs: entries that differ only in their keys.
-- ARGV[2] has a byte for each entry: how many equal checks it stands for.
--
-- algorithm() gives three functions for a tier. open(key, units) returns what was used before, and
-- close(key, units, refused_cost) charges the units that every tier had room for and returns the usage.
-- refund(key, units, ends) returns a charge.
local CONSUME, PEEK, BLOCK, REFUND = 0, 1, 2, 3
local STALE, FAILED = -1, -2
local FIXED_WINDOW = 1

local plan, repeats = ARGV[1], ARGV[2]
local named, position = decode('<d', plan)
local out, written, faults = { now }, 1, nil
local entry, first_key = 0, 0

while position <= #plan do
  local action, entries, amount, tier_count, lockout, kept_for
  action, entries, amount, tier_count, lockout, kept_for, position = decode('<dddddd', plan, position)
  local last_entry, key_count = entry + entries, lockout > 0 and tier_count + 1 or tier_count
  local cost = action == BLOCK and 1 or amount
  local tiers, stale, opened = {}, false, 0
  for t = 1, tier_count do
    local kind, window, given, capacity
    kind, window, given, capacity, position = decode('<dddd', plan, position)
    local open, close, refund = algorithm(kind, window, given, capacity)
    tiers[t] = { open, close, capacity > 0 and capacity or -1, refund, given }
    stale = stale or kind == FIXED_WINDOW and floor(named / window) ~= floor(now / window)
  end
  local read_lock, lock_after_checks, block
  if lockout > 0 then read_lock, lock_after_checks, block = locks(lockout, kept_for) end

  local function check(asked)
    local granted, ends = asked, 0
    if lockout > 0 then
      ends = read_lock(KEYS[first_key + key_count])
      if action == BLOCK then ends = block(KEYS[first_key + key_count], ends, amount) end
      if ends > now then granted = 0 end
    end
    local charge = action == CONSUME and cost or 0
    for t = 1, tier_count do
      local tier = tiers[t]
      opened = t
      local room = tier[3] - tier[1](KEYS[first_key + t], granted * charge)
      if room < granted * cost then granted = room < 0 and 0 or floor(room / cost) end
    end
    opened = 0
    local n = written + 1
    out[n] = granted
    for t = 1, tier_count do
      local a, b, c = tiers[t][2](KEYS[first_key + t], granted * charge, granted < asked and cost)
      out[n + 1], n = a, n + 1
      if b then out[n + 1], out[n + 2], n = b, c, n + 2 end
    end
    if lockout > 0 then
      if action == CONSUME then
        ends = lock_after_checks(KEYS[first_key + key_count], ends, granted > 0, granted < asked)
      end
      out[n + 1], n = ends, n + 1
    end
    written = n
  end

  local function run()
    while entry < last_entry do
      if action <= BLOCK and not stale then
        check(byte(repeats, entry + 1))
      else
        local status = 0
        if stale then
          status = STALE
        elseif action == REFUND then
          for t, tier in ipairs(tiers) do
            if tier[4](KEYS[first_key + t], amount, tier[5]) then status = 1 end
          end
        else
          call('DEL', unpack(KEYS, first_key + 1, first_key + key_count))
          status = 1
        end
        out[written + 1], written = status, written + 1
      end
      entry, first_key = entry + 1, first_key + key_count
    end
  end

  -- A script does not roll back, so a failed entry returns what it took, and the batch goes on without it.
  while entry < last_entry do
    local ok, fault = pcall(run)
    if not ok then
      for t = 1, opened do pcall(tiers[t][2], KEYS[first_key + t], 0) end
      faults = faults or {}
      faults[#faults + 1] = type(fault) == 'table' and fault.err or tostring(fault)
      out[written + 1], written = FAILED, written + 1
      entry, first_key, opened = entry + 1, first_key + key_count, 0
    end
  end
end

local numbers = encode('<' .. string.rep('d', written), unpack(out, 1, written))
return faults and { numbers, unpack(faults) } or numbers
