-- Runs a batch of any operations under any policies.
--
-- algorithm() gives three functions for a tier. open(key, units) returns what was used before, and
-- close(key, units, refused_cost) charges the units that every tier had room for and returns the usage.
-- refund(key, units, ends) returns a charge.
local CONSUME, BLOCK, REFUND = 0, 2, 3
local FIXED_WINDOW = 1

local named, position = decode('<d', plan)
local out, written, faults = { now }, 1, nil
local entry, first_key = 0, 0

while position <= #plan do
  local action, entries, amount, tier_count, lockout, kept_for
  action, entries, amount, tier_count, lockout, kept_for, position = decode('<dddddd', plan, position)
  local last_entry, key_count = entry + entries, lockout > 0 and tier_count + 1 or tier_count
  local cost = action == BLOCK and 1 or amount
  local charge = action == CONSUME and cost or 0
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

  local function checks()
    -- Locals are quicker than upvalues, and this loop is most of what a batch costs.
    local keys, out, tiers, tier_count, cost, charge = keys, out, tiers, tier_count, cost, charge
    local base, n = first_key, written
    for e = entry + 1, last_entry do
      local asked = merged and byte(repeats, e) or 1
      local granted, ends = asked, nil
      if read_lock then
        ends = read_lock(keys[base + key_count])
        if action == BLOCK then ends = block(keys[base + key_count], ends, amount) end
        if ends > now then granted = 0 end
      end
      for t = 1, tier_count do
        local tier = tiers[t]
        opened = t
        local room = tier[3] - tier[1](keys[base + t], granted * charge)
        if room < granted * cost then granted = room < 0 and 0 or floor(room / cost) end
      end
      opened = 0
      if granted < asked then out[n + 1], out[n + 2], n = REFUSED, granted, n + 2 end
      for t = 1, tier_count do
        local a, b, c = tiers[t][2](keys[base + t], granted * charge, granted < asked and cost)
        n = n + 1
        out[n] = a
        if b then out[n + 1], n = b, n + 1 end
        if c then out[n + 1], n = c, n + 1 end
      end
      if ends then
        n = n + 1
        out[n] = action == CONSUME and lock_after_checks(keys[base + key_count], ends, granted > 0, granted < asked) or ends
      end
      base = base + key_count
      entry, first_key, written = e, base, n
    end
  end

  local function change()
    local status = stale and STALE or 0
    if action == REFUND and not stale then
      for t, tier in ipairs(tiers) do
        if tier[4](keys[first_key + t], amount, tier[5]) then status = 1 end
      end
    elseif not stale then
      call('DEL', unpack(keys, first_key + 1, first_key + key_count))
      status = 1
    end
    out[written + 1], written = status, written + 1
    entry, first_key = entry + 1, first_key + key_count
  end

  -- A script does not roll back, so a failed entry returns what it took, and the batch goes on without it.
  while entry < last_entry do
    local ok, fault = pcall((action > BLOCK or stale) and change or checks)
    if not ok then
      for t = 1, opened do pcall(tiers[t][2], keys[first_key + t], 0) end
      faults = faults or {}
      faults[#faults + 1] = type(fault) == 'table' and fault.err or tostring(fault)
      out[written + 1], written = FAILED, written + 1
      entry, first_key, opened = entry + 1, first_key + key_count, 0
    end
  end
end
