-- Replaces the account at KEYS[1] with a cleared one, so that no process puts its count back.
-- A memory store needs none, since its only writer forgets the accounts with it.
-- ARGV has the new birth, and how long an account outlives its period.
local Account = require('account')
local is_account, old = pcall(function() return Account.read(redis.call('GET', KEYS[1])) end)
local ends = is_account and old.periods[1].ends
if ends == 0 then return end

-- A full Redis lets a script write once it has deleted something.
redis.call('DEL', KEYS[1])
if not is_account then return end

local time, cleared = redis.call('TIME'), Account.read(false)
local now = time[1] * 1000 + math.floor(time[2] / 1000)
cleared.birth, cleared.cleared_at = tonumber(ARGV[1]), now
redis.call('SET', KEYS[1], Account.bytes(cleared), 'PX', string.format('%d', math.max(ends + ARGV[2] - now, 1)))
