local call, floor, format, byte = redis.call, math.floor, string.format, string.byte
local encode, decode = struct.pack, struct.unpack
local FOREIGN = 'WRONGTYPE the key holds a value that cooper-rate-limit did not write'

-- Time is Redis's, read once, so processes with wrong clocks agree.
local time = call('TIME')
local now = time[1] * 1000 + floor(time[2] / 1000)
