-- A fixed window whose bounds come with the call, and whose key outlives it. Rust has the calendar.
--
-- Beside the counter, a string has two doubles for each threshold that was told: the threshold, and the highest `max`
-- that it was told for.
local try, encode, decode = redis.pcall, struct.pack, struct.unpack

return function(now, tier, plan, position)
  local starts, ends, expires, max, told_key, threshold_count
  starts, ends, expires, max, told_key, threshold_count, position = decode('<dddddd', plan, position)
  local thresholds, levels = {}, {}
  for i = 1, threshold_count do thresholds[i], levels[i], position = decode('<dd', plan, position) end

  local open, close, refund, _, count = require('fixed_window')(now, nil, nil, nil, nil, math.max(expires - now, 1))
  local period = { is_stale = now < starts or now >= ends, tells = told_key > 0, count = count }

  function period.read(base)
    open(KEYS[base + tier], 0)
  end

  -- Marks the thresholds that are newly reached, and returns a bit for each. It must not fail: the check is already charged.
  function period.tell(base)
    local bits, stored, told = 0, nil, nil
    for i = 1, threshold_count do
      if count() >= levels[i] then
        if not told then
          stored, told = try('GET', KEYS[base + told_key]), {}
          for at = 1, type(stored) == 'string' and #stored - 15 or 0, 16 do
            local threshold, highest = decode('>dd', stored, at)
            if threshold == threshold then told[threshold] = highest end
          end
        end
        if max > (told[thresholds[i]] or -1) then told[thresholds[i]], bits = max, bits + 2 ^ (i - 1) end
      end
    end
    if bits == 0 then return 0 end
    local marks = {}
    for threshold, highest in pairs(told) do marks[#marks + 1] = encode('>dd', threshold, highest) end
    local set = try('SET', KEYS[base + told_key], table.concat(marks), 'PX', string.format('%d', expires - now))
    return set.ok and bits or 0
  end

  return open, close, function(key, units) return refund(key, units, expires) end, period, position
end
