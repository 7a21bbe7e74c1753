local call, floor, format, byte = redis.call, math.floor, string.format, string.byte
local encode, decode = struct.pack, struct.unpack
local FOREIGN = 'WRONGTYPE the key holds a value that cooper-rate-limit did not write'

-- script.rs writes the arguments and reads the reply. The plan is the time by which the caller named the
-- buckets, and then runs: entries that differ only in their keys. If any entry stands for several equal
-- checks, a second argument has a byte for each entry that says for how many.
local keys, plan, repeats = KEYS, ARGV[1], ARGV[2]
local merged = repeats ~= nil

-- The reply has each entry's usage, or one of these in its place. REFUSED is followed by how many of the
-- entry's checks were granted, and then by the usage.
local STALE, FAILED, REFUSED = -1, -2, -3

-- Time is Redis's, read once, so processes with wrong clocks agree.
local time = call('TIME')
local now = time[1] * 1000 + floor(time[2] / 1000)
