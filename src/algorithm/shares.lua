-- Sizes a lease's share, and keeps a marker that says who may hold one: `0e` and a process's number, or `0` for
-- several. Either reads as zero to a script that adds up the counters.
local call, floor, format = redis.call, math.floor, string.format
local FRACTION_HELD = 8
-- A share is used for a second at most. What is left of it is back soon after.
local MARKED_FOR = '1500'

return function(process)
  local shares, own = {}, format('0e%d', process)

  -- A marker that cannot be read must not turn a refusal into a failure, which `onStoreError` might admit.
  function shares.are_elsewhere(key)
    local holder = redis.pcall('GET', key)
    return holder and holder ~= own
  end

  -- fixed_window.rs has the same rule, with an example.
  function shares.take(key, asked, held, rooms)
    local units = math.min(asked, floor((math.min(unpack(rooms)) + held) / FRACTION_HELD) - held)
    if units <= 0 then return 0 end
    call('SET', key, shares.are_elsewhere(key) and '0' or own, 'PX', MARKED_FOR)
    return units
  end

  return shares
end
