-- What both scripts share with codec.rs, which writes their arguments and reads their replies.
--
-- ARGV[1] is the plan: the time by which the caller named the buckets, and then runs. A run is a list of entries
-- that differ only in their keys. An entry may stand for several equal checks, and ARGV[2] then has a byte for
-- each entry that says how many.
--
-- The reply has each entry's usage, or a mark in its place. REFUSED is followed by how many of the entry's checks
-- were granted, and then by the usage. The text of each FAILED comes after all the numbers.
local STALE, FAILED, REFUSED = -1, -2, -3

-- Time is Redis's, read once, so processes with wrong clocks agree.
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function reply(numbers, count, faults)
  local packed = struct.pack('<' .. string.rep('d', count), unpack(numbers, 1, count))
  return faults and { packed, unpack(faults) } or packed
end

return now, reply, STALE, FAILED, REFUSED
