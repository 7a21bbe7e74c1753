-- Finds the version of the rules. With the argument "version" or "mark" that is all, and otherwise rules.lua follows.
--
-- KEYS are the version, the list and the changes.
local call, format = redis.call, string.format
local action, version_key, list_key, changes_key = ARGV[1], KEYS[1], KEYS[2], KEYS[3]

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- Without its key, the version is a digest of what is left. So no two states share a version, and only an empty store has none.
local stored_version = call('GET', version_key)
local version = stored_version or (call('GET', list_key) or '') .. (call('GET', changes_key) or '')
if not stored_version and version ~= '' then version = '?' .. redis.sha1hex(version) end

local function reply(...) return table.concat({ format('%d', now), ... }, '\n') end

-- The ACL has neither STRLEN nor EXISTS. A full Redis gives an error, and then the length is nil.
local function length_of(key) return tonumber(redis.pcall('SETRANGE', key, 0, '')) end

if action == 'version' then
  local hides_a_loss = stored_version and version ~= '' and (length_of(list_key) == 0 or length_of(changes_key) == 0)
  return reply(hides_a_loss and '?' or version)
end

-- An empty version says that there are no rules, which otherwise takes three GETs to find out.
if action == 'mark' then
  if version == '' then redis.pcall('SET', version_key, '', 'PX', 86400000) end
  return reply(version)
end
