-- What each command does to a stored account. stored.rs is its twin, and gives the reasons. bytes.rs gives the layout's constants.
local encode, decode, min, max = struct.pack, struct.unpack, math.min, math.max
local DAY, SAME_START_WITHIN, LARGEST_COUNT, BIRTH_PART = 86400000, 3600000, 2000000000000000, 2 ^ 26
local MOST_WRITERS, MOST_MARKS, PRESENT, PREVIOUS = 47, 16, 1, 2
local Account = {}

local function empty(starts, ends)
  return { outside = 0, floor_seen_at = 0, floor = 0, floor_birth = 0, floor_version = 0, restored = 0, restored_at = 0, reset_at = 0,
    has_ledger = 0, starts = starts, ends = ends, limit = -1, legacy = 0, units = 0, reserved = 0 }
end

local function read_period(bytes, at)
  local p = empty(0, 0)
  p.outside, p.floor_seen_at, p.floor, p.floor_birth, p.floor_version, p.restored, p.restored_at, p.reset_at,
    p.has_ledger, p.starts, p.ends, p.limit, p.legacy, p.units, p.reserved = decode(PERIOD_FORMAT, bytes, at)
  return p
end

local function period_bytes(p)
  return encode(PERIOD_FORMAT, p.outside, p.floor_seen_at, p.floor, p.floor_birth, p.floor_version, p.restored, p.restored_at, p.reset_at,
    p.has_ledger, p.starts, p.ends, p.limit, p.legacy, p.units, p.reserved)
end

local function new_writer(id, joined, wrote_at)
  return { id = id, joined = joined, epoch = 0, wrote_at = wrote_at, units = { 0, 0 }, reserved = { 0, 0 }, job_writes = 0 }
end

local function writer_bytes(w)
  return encode(WRITER_FORMAT, w.id, w.joined, w.epoch, w.wrote_at, w.units[1], w.reserved[1], w.units[2], w.reserved[2], w.job_writes)
end

local function find_writer(a, id)
  for place, writer in ipairs(a.writers) do
    if writer.id == id then return writer, place end
  end
end

-- `bytes` is false for an account that is not stored.
function Account.read(bytes)
  local a = { birth = 0, version = 0, cleared_at = 0, dropped_at = 0, writers = {}, marks = {} }
  if not bytes then
    a.periods = { empty(0, 0), empty(0, 0) }
    return a
  end
  local marks_at = #bytes + 1 >= WRITERS_AT and #bytes + 1 - decode('<d', bytes, MARK_COUNT_AT) * MARK_BYTES or 0
  if not (marks_at >= WRITERS_AT and marks_at <= #bytes + 1 and (marks_at - WRITERS_AT) % WRITER_BYTES == 0) then
    error(require('foreign'))
  end
  a.cleared_at, a.dropped_at = decode('<dd', bytes)
  a.periods = { read_period(bytes, PRESENT_AT), read_period(bytes, PREVIOUS_AT) }
  a.birth, a.version = decode('<dd', bytes, BIRTH_AT)
  for at = WRITERS_AT, marks_at - 1, WRITER_BYTES do
    local w = new_writer(0, 0, 0)
    w.id, w.joined, w.epoch, w.wrote_at, w.units[1], w.reserved[1], w.units[2], w.reserved[2], w.job_writes =
      decode(WRITER_FORMAT, bytes, at)
    a.writers[#a.writers + 1] = w
  end
  for at = marks_at, #bytes, MARK_BYTES do
    local threshold, highest, writer = decode(MARK_FORMAT, bytes, at)
    a.marks[#a.marks + 1] = { threshold = threshold, max = highest, writer = writer }
  end
  return a
end

-- With `only`, the other writers are left out, as in a reply.
function Account.bytes(a, only)
  local parts = { encode('<ddd', a.cleared_at, a.dropped_at, #a.marks), period_bytes(a.periods[PREVIOUS]),
    period_bytes(a.periods[PRESENT]), encode('<dd', a.birth, a.version) }
  for _, writer in ipairs(a.writers) do
    if not only or writer.id == only then parts[#parts + 1] = writer_bytes(writer) end
  end
  for _, mark in ipairs(a.marks) do parts[#parts + 1] = encode(MARK_FORMAT, mark.threshold, mark.max, mark.writer) end
  return table.concat(parts)
end

function Account.used(period)
  return max(period.units + period.legacy, 0)
end

local function period_holding(a, time)
  return time >= a.periods[PRESENT].starts and PRESENT or time >= a.periods[PREVIOUS].starts and PREVIOUS or nil
end

function Account.has_outlived(a, stamp)
  local own = find_writer(a, stamp.writer)
  return own and own.epoch > stamp.epoch
end

function Account.sends_back(a, stamp)
  return stamp.birth ~= 0 and stamp.birth ~= a.birth or Account.has_outlived(a, stamp)
end

local function begin_period(a, starts, ends, skipped)
  a.periods[PRESENT].ends = starts
  a.periods, a.marks = { empty(starts, ends), skipped or a.periods[PRESENT] }, {}
  for _, w in ipairs(a.writers) do
    w.units, w.reserved = { 0, skipped and 0 or w.units[PRESENT] }, { 0, skipped and 0 or w.reserved[PRESENT] }
  end
end

local function close_reservations(a, writer)
  for place, period in ipairs(a.periods) do
    period.reserved, writer.reserved[place] = period.reserved - writer.reserved[place], 0
  end
end

function Account.advance(a, span, now)
  local present = a.periods[PRESENT]
  if present.ends == 0 then
    a.periods = { empty(span.starts, span.ends), empty(span.before, span.starts) }
  elseif span.is_given and math.abs(span.starts - present.starts) <= SAME_START_WITHIN then
    present.ends = max(present.ends, span.ends)
  elseif span.is_given and span.starts > present.starts then
    begin_period(a, span.starts, span.ends, present.ends <= span.before and empty(span.before, span.starts))
  end
  local ended = a.periods[PRESENT].ends
  if now >= ended then
    local aim, ends = ended + span.ends - span.starts, nil
    for _, each in ipairs({ span.before, span.starts, span.ends, span.after }) do
      if each > ended and (not ends or math.abs(each - aim) < math.abs(ends - aim)) then ends = each end
    end
    ends = ends or aim
    if ends > now then
      begin_period(a, ended, ends)
    elseif ends == span.starts then
      begin_period(a, ends, span.ends, empty(ended, ends))
    else
      begin_period(a, span.starts, span.ends, empty(span.before, span.starts))
    end
  end
  if a.periods[PRESENT].reserved ~= 0 or a.periods[PREVIOUS].reserved ~= 0 then
    for _, writer in ipairs(a.writers) do
      if writer.wrote_at + DAY <= now then close_reservations(a, writer) end
    end
  end
end

local function bring_forward(a, id, wrote_at)
  local writer, place = find_writer(a, id)
  if writer then
    table.remove(a.writers, place)
  elseif #a.writers >= MOST_WRITERS then
    local last = table.remove(a.writers)
    close_reservations(a, last)
    a.dropped_at = max(a.dropped_at, last.wrote_at)
  end
  table.insert(a.writers, 1, writer or new_writer(id, a.version, wrote_at))
  return a.writers[1]
end

function Account.start_write(a, stamp, now)
  if a.birth == 0 then a.birth = 1 + stamp.writer % BIRTH_PART * BIRTH_PART + now % BIRTH_PART end
  a.version = a.version + 1
  for _, period in ipairs(stamp.has_ledger and a.periods or {}) do
    if period.has_ledger == 0 then period.has_ledger, period.outside = 1, period.units - period.reserved end
  end
  if stamp.writer ~= 0 then
    local own = bring_forward(a, stamp.writer, now)
    own.epoch, own.wrote_at = max(own.epoch, stamp.epoch), now
  end
end

local function count_job_write(a, stamp)
  local own = find_writer(a, stamp.writer)
  if own then own.job_writes = own.job_writes + 1 end
end

local function add(a, id, place, units, reserved)
  local period, own = a.periods[place], find_writer(a, id)
  period.units, period.reserved = min(period.units + units, LARGEST_COUNT), period.reserved + reserved
  if own then own.units[place], own.reserved[place] = own.units[place] + units, own.reserved[place] + reserved end
end

local function add_outside(period, units)
  period.outside = period.outside + units * period.has_ledger
end

local function add_to_total(a, stamp, place, units, reserved)
  add(a, stamp.writer, place, units, reserved)
  add_outside(a.periods[place], stamp.has_ledger and 0 or units - reserved)
end

function Account.reset(a, span, now)
  local old, new = a.periods[PRESENT], empty(a.periods[PRESENT].starts, span.ends)
  a.periods[PRESENT], new.limit, new.reset_at = new, old.limit, max(now, old.reset_at + 1)
  for _, writer in ipairs(a.writers) do writer.units[PRESENT], writer.reserved[PRESENT] = 0, 0 end
end

function Account.covers(marks, threshold, highest)
  for _, mark in ipairs(marks) do
    if mark.threshold == threshold and mark.max >= highest then return true end
  end
  return false
end

function Account.mark(a, threshold, highest, writer)
  if Account.covers(a.marks, threshold, highest) then return end
  a.marks[#a.marks + 1] = { threshold = threshold, max = highest, writer = writer }
  if #a.marks <= MOST_MARKS then return end
  for place, old in ipairs(a.marks) do
    if Account.covers(a.marks, old.threshold, old.max + 1) then return table.remove(a.marks, place) end
  end
  table.remove(a.marks, 1)
end

local function offers_of(a, update)
  local offers = {}
  for _, offer in ipairs(update.offers) do
    if offer.birth ~= a.birth and offer.seen_at > a.cleared_at then offers[#offers + 1] = offer end
  end
  return offers
end

function Account.take_offered_bounds(a, update)
  local offers = offers_of(a, update)
  local last = offers[#offers]
  if a.periods[PRESENT].ends ~= 0 or not last then return end
  local starts = 2 * last.starts - last.ends
  for place = #offers, 1, -1 do
    if offers[place].ends == last.starts then starts = offers[place].starts end
  end
  a.periods = { empty(last.starts, last.ends), empty(starts, last.starts) }
end

local function change_for(period, count, now)
  if period.starts ~= count.seen_starts or period.reset_at > count.reset_at or now < count.starts or now >= count.ends then return end
  local settled = period.units - period.reserved + period.legacy
  return max(min(count.most_put_back - period.floor - period.restored, 0), count.settled - settled)
end

function Account.is_changed_by(a, update, now)
  local count, present = update.ledger_count, a.periods[PRESENT]
  local change = count and change_for(present, count, now)
  return update.ends_doubt or #update.postings > 0 or update.job or update.restore or #offers_of(a, update) > 0
    or change and (change ~= 0 or count.starts ~= present.starts or count.ends ~= present.ends)
end

local function follow_ledger(a, count, now)
  local present, previous = unpack(a.periods)
  local change = change_for(present, count, now)
  if not change then return end
  present.units, present.restored = present.units + change, present.restored + change
  present.starts, present.ends, present.restored_at = count.starts, count.ends, now
  previous.starts, previous.ends = min(previous.starts, count.starts - 1), count.starts
end

local function replace_restored(period, units)
  local overlap = max(min(units, period.restored), 0)
  period.restored, period.units = period.restored - overlap, period.units - overlap
end

local function is_later_than_floor(offer, period)
  return offer.seen_at > period.floor_seen_at or offer.seen_at == period.floor_seen_at and offer.version > period.floor_version
end

local function take_offer(a, offer, now)
  local place, present, previous = period_holding(a, min(offer.seen_at, offer.ends - 1)), unpack(a.periods)
  place = present.starts == offer.starts and PRESENT or previous.starts == offer.starts and PREVIOUS or place
  if not place or a.periods[place].reset_at >= offer.seen_at then return nil end
  local is_same_account = present.floor_birth == offer.birth
  local is_news = present.floor_birth ~= 0 and (not is_same_account or is_later_than_floor(offer, present))
  local is_next = is_same_account and offer.starts > present.starts
  local is_cut = offer.starts == present.starts and offer.ends <= offer.seen_at and offer.ends < present.ends
  if place == PRESENT and is_news and (is_next or is_cut) then
    begin_period(a, is_next and offer.starts or offer.ends, is_next and offer.ends or present.ends)
    a.periods[PRESENT].has_ledger, place = present.has_ledger, is_next and PRESENT or PREVIOUS
  elseif place == PREVIOUS and previous.floor_birth == 0 then
    previous.starts = min(offer.starts, previous.ends - 1)
  end
  if place == PRESENT and present.floor_birth == 0 and (present.starts ~= offer.starts or present.ends ~= offer.ends) then
    if offer.ends > now then
      present.starts, present.ends = offer.starts, offer.ends
    else
      present.starts, previous.starts, place = offer.ends, offer.starts, PREVIOUS
    end
    previous.starts, previous.ends = min(previous.starts, present.starts - 1), present.starts
  end
  local period = a.periods[place]
  local is_better = period.floor_birth == 0
    or period.floor_birth == offer.birth and is_later_than_floor(offer, period)
    or period.floor_birth ~= offer.birth and offer.units > period.floor
  if is_better then
    local raise = offer.units - period.floor
    period.floor, period.floor_birth, period.floor_version, period.floor_seen_at = offer.units, offer.birth, offer.version, offer.seen_at
    period.limit, period.units = period.limit < 0 and offer.limit or period.limit, period.units + raise
    replace_restored(period, raise)
  end
  return place
end

-- It gives what the job's key is to hold: the same table if that is unchanged, or nil.
local function change_job_in(a, place, job, change, now)
  if job and (job.author == 0 or change.author and change.author ~= job.author) then return job end
  if job and change.author and change.units == job.units and change.is_reserved == (job.reserved_by ~= 0) then return job end
  local period = a.periods[place]
  local is_no_debt = job and change.author and (change.units or 0) <= job.units
  if is_no_debt and job.reset_at ~= period.reset_at and job.birth == a.birth then return job end
  if job and job.reset_at == period.reset_at and (job.birth == a.birth or job.reserved_by == 0) then
    local holder = find_writer(a, job.reserved_by)
    add(a, job.reserved_by, place, -job.units, holder and -min(holder.reserved[place], job.units) or 0)
  end
  local units, author, reserved_by = change.units or job and job.units or 0, change.author or 0, 0
  if change.is_reserved then
    local half = math.floor(now / (DAY / 2))
    reserved_by = -1 - half
    bring_forward(a, reserved_by, half * (DAY / 2))
  end
  add(a, reserved_by, place, units, change.is_reserved and units or 0)
  if units == 0 and author ~= 0 then return nil end
  return { author = author, units = units, reserved_by = reserved_by, starts = period.starts, reset_at = period.reset_at, birth = a.birth }
end

local function settled_of(job)
  return job and job.reserved_by == 0 and job.units or 0
end

local function change_job(a, stamp, old, change, now)
  local is_unmoved = old and (old.starts <= a.periods[PREVIOUS].starts or old.starts == a.periods[PRESENT].starts)
  local place = period_holding(a, is_unmoved and old.starts or change.time)
  if not place then return old end
  local job, period = change_job_in(a, place, old, change, now), a.periods[place]
  local enters_ledger = stamp.has_ledger and change.units and (not change.author or job ~= old)
  if job == old and not enters_ledger then return old end
  old = old and old.reset_at == period.reset_at and old.birth == a.birth and old or nil
  local was_in_ledger = old and old.is_in_ledger > 0
  local is_in_ledger = enters_ledger or stamp.has_ledger and was_in_ledger
  local before = was_in_ledger and (stamp.has_ledger and 0 or old.units) or settled_of(old)
  add_outside(period, (is_in_ledger and 0 or settled_of(job)) - before)
  return job and { author = job.author, units = job.units, reserved_by = job.reserved_by, starts = job.starts, reset_at = job.reset_at,
    birth = job.birth, is_in_ledger = is_in_ledger and 1 or 0 }
end

function Account.charge(a, stamp, units, is_reserved)
  add_to_total(a, stamp, PRESENT, units, is_reserved and units or 0)
end

function Account.take_job(a, stamp, job, units, is_reserved, now)
  count_job_write(a, stamp)
  return job or change_job(a, stamp, nil, { author = stamp.serial, units = units, is_reserved = is_reserved and units > 0, time = now }, now)
end

-- It gives the job, as change_job does.
function Account.update(a, stamp, update, job, now)
  local offers = offers_of(a, update)
  Account.start_write(a, stamp, now)
  if update.job then count_job_write(a, stamp) end
  for _, offer in ipairs(offers) do
    if take_offer(a, offer, now) == PRESENT then
      for _, mark in ipairs(update.marks) do Account.mark(a, mark.threshold, mark.max, 0) end
    end
  end
  local frees_marks = update.ends_doubt
  for _, offer in ipairs(update.offers) do
    if offer.birth == a.birth and offer.starts > a.periods[PRESENT].starts then frees_marks = false end
  end
  for place = frees_marks and #a.marks or 0, 1, -1 do
    local mark, was_heard = a.marks[place], false
    for _, each in ipairs(update.marks) do was_heard = was_heard or each.threshold == mark.threshold and each.max == mark.max end
    if mark.writer == stamp.writer and not was_heard then table.remove(a.marks, place) end
  end
  for _, posting in ipairs(update.postings) do
    local place = period_holding(a, posting.time)
    if place then add_to_total(a, stamp, place, posting.units, posting.reserved) end
    if place and posting.late_since <= a.periods[place].restored_at then replace_restored(a.periods[place], posting.units) end
  end
  if update.job and (update.job.birth == 0 or update.job.birth == a.birth) then job = change_job(a, stamp, job, update.job, now) end
  local period = update.restore and a.periods[period_holding(a, update.restore.time)]
  if period then
    local raise = max(update.restore.count - period.units - period.legacy, 0)
    period.units, period.restored, period.restored_at = period.units + raise, period.restored + raise, now
  end
  if update.ledger_count then follow_ledger(a, update.ledger_count, now) end
  return job
end

return Account
