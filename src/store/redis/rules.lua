-- Reads and changes the rules. The stored-format page has the layout, and rules.rs reads the replies.
--
-- It runs after rules_version.lua, and uses its keys and locals. ARGV is one of these:
--   "read"
--   "rewrite", the expected version, the new version, the list, the changes
--   "lift", the time to come after, a nonce, the author, the rule's id
--   "add", the time to come after, a nonce, the author, the rule's id, slot, length and JSON, the id that it must replace
--     (empty for none, "*" for any), and the list of a store with no rules
-- Nothing here walks the lines, since that would block Redis for 30 ms among 10,000 rules.
local LEAST_ROOM = 1000
-- Format 3 writes a version of another form.
local changed_at, room = version:match('^(%d+):(-?%d+):')

local function read(key, head)
  local value = call('GET', key) or ''
  if value ~= '' and not value:find(head) then error({ err = 'WRONGTYPE the key does not hold a list of rules' }) end
  return value
end
local function read_list() return read(list_key, '^%d+\t%d+\t%d+\n') end

-- The reply is in pieces, since joining long strings is slow.
if action == 'read' then
  local changes = read(changes_key, '^%d+\n')
  -- After a write of format 4 the list holds nothing that the changes lack.
  if changed_at and changes ~= '' and length_of(list_key) ~= 0 then return { reply(version), '\0', changes } end
  return { reply(version), '\0', changes, '\0', read_list() }
end

-- A full Redis lets a script write once it has run DEL. And if a later command fails, the missing version leads to a rewrite.
local function begin_writing() call('DEL', version_key) end

if action == 'rewrite' then
  if version ~= ARGV[2] then return reply('conflict') end
  begin_writing()
  call('SET', list_key, ARGV[4])
  call('SET', changes_key, ARGV[5])
  call('SET', version_key, ARGV[3])
  return reply('rewritten', ARGV[3])
end

local after, nonce, author, id, slot, length, json, expected, empty_list = unpack(ARGV, 2)
local list, is_lift = read_list(), action == 'lift'
local is_new = version == ''
if not is_new and (not changed_at or list == '') then return reply('rewrite') end
changed_at, room = tonumber(changed_at) or 0, tonumber(room) or LEAST_ROOM

-- The line that is lifted or replaced. `start` is its offset in the list. A slot has 16 digits.
local found = list:find(is_lift and '\t' .. id .. '\t' or '\n' .. slot .. '\t', 1, true)
local start = found and (is_lift and found - 17 or found)
local old_line, old_id, old_ends
if start then old_line, old_id, old_ends = list:match('^([^\t]*\t([^\t]*)\t(%d+)\t[^\n]*)', start + 1) end
local removed = old_line and (old_ends == '0' or old_ends + 0 > now) and old_line
if is_lift then expected = id end
if expected ~= '*' and expected ~= (removed and old_id or '') then return reply('unexpected') end
if not is_lift and room + (removed and LEAST_ROOM or 0) <= 0 then return reply('rewrite') end

-- Only the changes have a rule's author. It is the field before the rule's line.
if removed then
  local changes = read(changes_key, '^%d+\n')
  local tab = changes:find('\t' .. removed, 1, true)
  local from = tab
  while from and from > 1 and changes:sub(from - 1, from - 1) ~= '\t' do from = from - 1 end
  removed = (tab and changes:sub(from, tab) or '\t') .. removed
end

begin_writing()
if is_new then
  list = empty_list
  call('SET', list_key, list)
  call('SET', changes_key, '0\n')
end
local changes_length = length_of(changes_key) or 0
if changes_length == 0 then return reply('rewrite') end

-- The old line keeps its length. It loses its slot, and gets an end in the past.
if old_line then
  call('SETRANGE', list_key, start, ('-'):rep(16) .. '\t' .. old_id .. '\t1' .. ('0'):rep(#old_ends - 1))
end
local change
if is_lift then
  change = 'lift\t' .. author .. '\t' .. removed
else
  local line = format('%s\t%s\t%d\t%d\t', slot, id, length == '0' and 0 or now + length, now) .. json
  change, room = (removed and 'replace' or 'add') .. '\t\t' .. author .. '\t' .. line, room - 1
  call('SETRANGE', list_key, #list, line .. '\n')
end
local at = math.max(time[1] * 1000000 + time[2], changed_at + 1, after + 1)
local new_version = format('%d:%d:%s', at, room, nonce)
change = format('%d\t', at) .. change
call('SETRANGE', changes_key, changes_length, change .. '\n')
call('SET', version_key, new_version)
return reply('made', version, new_version, change, removed or '')
