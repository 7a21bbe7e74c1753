-- The script with which format 3 changes rules, as it was released. Tests run it to act as a process of that release.
--
-- KEYS are the version and the list. ARGV is "list", or "add", a new version, the rule's slot, id, length and JSON, or
-- "remove", a new version and the id.
local MOST_RULES, NEVER = 10000, 2 ^ 53
local call, format = redis.call, string.format
local action, new_version = ARGV[1], ARGV[2]

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

-- If either key is gone, there are no rules.
local version = call('GET', KEYS[1])
local list = version and call('GET', KEYS[2]) or ''
local count, first_end, last_end, start = list:match('^(%d+)\t(%d+)\t(%d+)\n()')
if list ~= '' and not count then return redis.error_reply('WRONGTYPE the key does not hold a list of rules') end
count, first_end, last_end = tonumber(count) or 0, tonumber(first_end) or NEVER, tonumber(last_end) or 0

if action == 'list' then return format('%d\t', now) .. (count > 0 and version or '') .. '\n' .. list:sub(start or 1) end

local line, ends, sought
if action == 'add' then
  ends, sought = ARGV[5] + 0 > 0 and now + ARGV[5] or NEVER, '\n' .. ARGV[3] .. '\t'
  line = format('%s\t%s\t%d\t%d\t', ARGV[3], ARGV[4], ends == NEVER and 0 or ends, now) .. ARGV[6] .. '\n'
else
  sought = '\t' .. ARGV[3] .. '\t'
end

local function note(time)
  count, first_end, last_end = count + 1, math.min(first_end, time), math.max(last_end, time)
end

-- Most rules are appended, which costs little however many there are. Only SET takes a TTL away.
local found, removed, lines = list:find(sought, 1, true), '', nil
if found or count == 0 or first_end <= now or ends == NEVER and last_end < NEVER then
  count, first_end, last_end, lines = 0, NEVER, 0, {}
  for from, each, to in list:sub(start or 1):gmatch('()([^\n]*\n)()') do
    local time = tonumber(each:match('^[^\t]*\t[^\t]*\t([1-9]%d*)\t')) or NEVER
    if time > now and found and from <= found + 2 - start and found + 2 - start < to then
      removed = each
    elseif time > now then
      lines[count + 1] = each
      note(time)
    end
  end
end
if line and count >= MOST_RULES then return 'full' end
if line then note(ends) elseif removed == '' then return format('%d\n', count) end

local function set(key, value)
  if last_end == NEVER then return call('SET', key, value) end
  call('SET', key, value, 'PX', format('%d', last_end - now))
end

local head = format('%05d\t%016d\t%016d\n', count, first_end, last_end)
if count == 0 then
  call('DEL', KEYS[1], KEYS[2])
else
  if lines then
    set(KEYS[2], head .. table.concat(lines) .. (line or ''))
  else
    call('SETRANGE', KEYS[2], #list, line)
    call('SETRANGE', KEYS[2], 0, head)
    if last_end < NEVER then call('PEXPIRE', KEYS[2], format('%d', last_end - now)) end
  end
  set(KEYS[1], new_version)
end

-- How many are left, the rule that was added if any, and the one that was removed or replaced if any.
return format('%d\n', count) .. (line or '') .. removed
