-- What the commands that decide nothing do to one of batch.lua's tiers.
local DEEPEST_DEBT = 2000000000000000

-- Says whether it returned anything, and whether it charged anything.
local function settle(tier, key)
  local open, close, debt = tier[1], tier[2], tier[4]
  if tier.surplus > 0 then return tier.give_back(key, tier.surplus, tier.ends), false end
  if debt > 0 then debt = math.min(debt, DEEPEST_DEBT - open(key, 0)) end
  if debt <= 0 then return false, false end
  open(key, debt)
  close(key, debt)
  return false, true
end

local function reset(tier, key)
  if tier.is_cleared == 1 then redis.call('DEL', key) end
end

-- These two say whether the hold had lapsed.
local function renew(tier, key)
  return tier.renew and tier.renew(key)
end

local function release(tier, key)
  return tier.renew and tier.give_back(key)
end

return { settle = settle, reset = reset, renew = renew, release = release }
