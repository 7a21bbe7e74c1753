-- Adds one limiter's figures to the activity, or reads it. docs/internals/stored-format.md has the layout, and
-- src/activity/bucket.rs is the twin of `merge`.
--
-- KEYS are the index, and then buckets or the probe's key. ARGV is "read" and the place of the first key to read, or "probe". Or it
-- is "add", the limiter's name and its line in the index, the figures, the hour, 1 if the process has yet to write to this minute, and
-- how long the minute's bucket and the hour's have to live. Some hosts bill each command, so adding asks for the time only once an hour.
local MOST_NAMES, MOST_LINES, INDEXED_HOURS = 200, 600, 49
local TOP, MOST_BYTES, ENTRY = 10, 3060, '>BI5I5Bc0Bc0'
-- From this kind on, a label starts with a time, and the later one stands.
local FIRST_DATED = 4
local call, format, encode, decode = redis.call, string.format, struct.pack, struct.unpack

local function now()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

if ARGV[1] == 'read' then
  local values = { encode('>d', now()) }
  for place = tonumber(ARGV[2]), #KEYS do
    local value = call('GET', KEYS[place]) or ''
    values[#values + 1] = encode('>I4', #value) .. value
  end
  return table.concat(values)
end

if ARGV[1] == 'probe' then
  call('SET', KEYS[2], '', 'PX', 1)
  return ''
end

local function is_indexed(name, line, given_hour)
  local index, rest = call('GET', KEYS[1]) or '', '\t' .. name .. '\t' .. line .. '\n'
  if index:find(given_hour .. rest, 1, true) then return true end
  local hour = math.floor(now() / 3600000)
  local own = format('%d', hour) .. rest
  local lines, names, name_count = { own }, { [name] = true }, 1
  for each, seen, other, its_line in index:gmatch('((%d+)\t([^\t]*)\t([^\n]*)\n)') do
    if seen + INDEXED_HOURS > hour and (other ~= name or its_line ~= line) then
      lines[#lines + 1] = each
      if not names[other] then names[other], name_count = true, name_count + 1 end
    end
  end
  if name_count > MOST_NAMES then return false end
  call('SET', KEYS[1], table.concat(lines, '', 1, math.min(#lines, MOST_LINES)), 'PX', INDEXED_HOURS * 3600000)
  return true
end

local function merge(stored, added)
  local kinds, known, arrivals = {}, {}, 0
  for _, value in ipairs({ stored, added }) do
    local position = 1
    while position <= #value do
      local kind, weight, count, id, label
      kind, weight, count, id, label, position = decode(ENTRY, value, position)
      local entry = known[kind .. ' ' .. id]
      if not entry then
        arrivals, kinds[kind] = arrivals + 1, kinds[kind] or {}
        entry = { weight = 0, count = 0, id = id, label = '', arrival = arrivals }
        known[kind .. ' ' .. id] = entry
        table.insert(kinds[kind], entry)
      end
      entry.weight, entry.count = entry.weight + weight, entry.count + count
      if label ~= '' and (kind < FIRST_DATED or label:sub(1, 14) >= entry.label:sub(1, 14)) then entry.label = label end
    end
  end
  local order = {}
  for kind, entries in pairs(kinds) do
    order[#order + 1] = kind
    table.sort(entries, function(a, b) return a.weight > b.weight or a.weight == b.weight and a.arrival < b.arrival end)
  end
  table.sort(order)
  -- The first of each kind is written first, so that it is the lightest who lose their labels to the size limit.
  local pieces, room = {}, MOST_BYTES
  for rank = 1, TOP do
    for _, kind in ipairs(order) do
      local entry, dropped = kinds[kind][rank], kinds[kind][TOP + 1]
      if entry and 13 + #entry.id <= room then
        local label = 13 + #entry.id + #entry.label <= room and entry.label or ''
        local weight = entry.weight - (dropped and dropped.weight or 0)
        pieces[#pieces + 1] = encode(ENTRY, kind, weight, entry.count, #entry.id, entry.id, #label, label)
        room = room - #pieces[#pieces]
      end
    end
  end
  return table.concat(pieces)
end

local _, name, line, figures, hour, may_be_first, minute_ttl, hour_ttl = unpack(ARGV)
local minute_key, hour_key = KEYS[2], KEYS[3]
if not is_indexed(name, line, hour) then return 'full' end
if hour_ttl ~= '0' then call('SET', hour_key, merge(call('GET', hour_key) or '', figures), 'PX', hour_ttl) end
if minute_ttl ~= '0' and not (may_be_first == '1' and call('SET', minute_key, merge('', figures), 'PX', minute_ttl, 'NX')) then
  call('SET', minute_key, merge(call('GET', minute_key) or '', figures), 'PX', minute_ttl)
end
return ''
