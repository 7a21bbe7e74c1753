-- Runs a command on the account of one of batch.lua's tiers. store/memory/accounts.rs is its twin, and accounts.rs writes its plan.
local call, format, encode, decode, max = redis.call, string.format, struct.pack, struct.unpack, math.max
local usual, Account = require('usual_admission'), nil
local DAY, REFUSED = 86400000, 0

local function read_list(plan, position, ...)
  local names, list, count = { ... }, {}, nil
  count, position = decode('<d', plan, position)
  for place = 1, count do
    list[place] = {}
    for _, name in ipairs(names) do list[place][name], position = decode('<d', plan, position) end
  end
  return list, position
end

local function read_update(plan, position)
  local update, jobs, restores, counts = {}, nil, nil, nil
  update.ends_doubt, position = decode('<d', plan, position)
  update.offers, position = read_list(plan, position, 'birth', 'version', 'seen_at', 'starts', 'ends', 'limit', 'units')
  update.marks, position = read_list(plan, position, 'threshold', 'max')
  update.postings, position = read_list(plan, position, 'time', 'units', 'reserved', 'late_since')
  jobs, position = read_list(plan, position, 'author', 'units', 'is_reserved', 'time', 'birth')
  restores, position = read_list(plan, position, 'time', 'count')
  counts, position = read_list(plan, position, 'seen_starts', 'starts', 'ends', 'reset_at', 'settled', 'most_put_back')
  update.ends_doubt, update.job, update.restore, update.ledger_count = update.ends_doubt > 0, jobs[1], restores[1], counts[1]
  for _, job in ipairs(jobs) do
    job.author, job.units, job.is_reserved = job.author >= 0 and job.author, job.units >= 0 and job.units, job.is_reserved > 0
  end
  return update, position
end

local function read_job(key)
  local bytes, job = call('GET', key), {}
  if not bytes then return nil end
  if #bytes ~= 56 then error(require('foreign')) end
  job.author, job.units, job.reserved_by, job.starts, job.reset_at, job.birth, job.is_in_ledger = decode('<ddddddd', bytes)
  return job
end

local function write_job(key, job)
  if not job then return call('DEL', key) end
  local bytes = encode('<ddddddd', job.author, job.units, job.reserved_by, job.starts, job.reset_at, job.birth, job.is_in_ledger)
  call('SET', key, bytes, 'PX', DAY)
end

-- Format 3 has two big-endian doubles for each threshold that was reported: the threshold, and the highest `max`.
local function read_legacy_marks(key)
  local bytes, marks = redis.pcall('GET', key), {}
  for at = 1, type(bytes) == 'string' and #bytes - 15 or 0, 16 do
    local threshold, highest = decode('>dd', bytes, at)
    marks[#marks + 1] = { threshold = threshold, max = highest }
  end
  return marks
end

-- `tier` is its place, and `cost` and `capacity` are its terms. It gives the tier's `open` and `close`, and the period.
return function(now, command, tier, cost, capacity, entries, plan, position)
  local span, period = {}, { tier = tier }
  local is_given, legacy_starts, kept_for, shown_max, reserves, is_guarded, has_ledger, legacy_key, marks_key, job_key, has_update
  span.before, span.starts, span.ends, span.after, is_given, legacy_starts, kept_for, shown_max, reserves, is_guarded,
    has_ledger, legacy_key, marks_key, job_key, has_update, position = decode('<ddddddddddddddd', plan, position)
  span.is_given = is_given > 0
  local thresholds, update
  thresholds, position = read_list(plan, position, 'threshold', 'level')
  if has_update > 0 then update, position = read_update(plan, position) end
  local stamps_at = position
  period.is_stale = now < span.starts or now >= span.ends

  local account, stamp, job, stored_starts, stored_ends, stored_limit, is_full

  -- Reads the account for the `nth` entry, whose keys come after `base`. True if the check must be sent back unwritten.
  -- `period.bytes` is set if the account has just been read.
  function period.load(base, nth)
    Account, stamp, is_full = Account or require('account'), { has_ledger = has_ledger > 0 }, false
    stamp.writer, stamp.epoch, stamp.birth, stamp.serial = decode('<dddd', plan, stamps_at + (nth - 1) * 32)
    account = Account.read(period.bytes or call('GET', KEYS[base + tier]))
    job = job_key > 0 and read_job(KEYS[base + job_key]) or nil
    local legacy, stored = tonumber(call('GET', KEYS[base + legacy_key]) or 0), account.periods[1]
    if not (legacy and legacy >= 0) then error(require('foreign')) end
    stored_starts, stored_ends, stored_limit = stored.starts, stored.ends, stored.limit
    if update then Account.take_offered_bounds(account, update) end
    Account.advance(account, span, now)
    for _, each in ipairs(account.periods) do
      if each.starts == legacy_starts then each.legacy = legacy end
    end
    return is_guarded > 0 and Account.sends_back(account, stamp)
  end

  -- A job that has been charged needs no more room.
  local function open()
    return job and command == ACQUIRE and 0 or Account.used(account.periods[1])
  end

  -- The reply has the account itself, so this gives only whether the check repeats a job.
  local function close(_, units, refused_cost)
    is_full = command == ACQUIRE and refused_cost and open() + units + refused_cost > capacity
    return job and command == ACQUIRE and 1 or 0
  end

  -- Gives the thresholds that are newly reached, each with the writer who is to report it.
  local function find_marks(base)
    local present, marks, reported = account.periods[1], {}, nil
    local used = Account.used(present)
    local settled = used - math.min(max(present.reserved, 0), used)
    for _, each in ipairs(thresholds) do
      local is_reached = each.threshold == REFUSED and is_full or each.threshold ~= REFUSED and settled >= each.level
      if is_reached and stamp.writer ~= 0 and not Account.covers(account.marks, each.threshold, shown_max) then
        reported = reported or present.starts == legacy_starts and read_legacy_marks(KEYS[base + marks_key]) or {}
        marks[#marks + 1] = { each.threshold, Account.covers(reported, each.threshold, shown_max) and 0 or stamp.writer }
      end
    end
    return marks
  end

  -- Does what the command calls for, now that so many checks are `admitted`. It gives the account as the reply shows it.
  function period.store(base, admitted)
    local is_written, old_job = true, job
    if admitted > 0 then
      Account.start_write(account, stamp, now)
      account.version = account.version + admitted - 1
      if job_key > 0 then
        job = Account.take_job(account, stamp, job, cost, reserves > 0, now)
      else
        Account.charge(account, stamp, admitted * cost, reserves > 0)
      end
    elseif command == RESET then
      Account.start_write(account, stamp, now)
      Account.reset(account, span, now)
    elseif update and not update.restore and Account.has_outlived(account, stamp) then
      return Account.bytes(account, stamp.writer)
    elseif update and Account.is_changed_by(account, update, now) then
      job = Account.update(account, stamp, update, job, now)
    else
      is_written = false
    end
    local present, marks = account.periods[1], find_marks(base)
    local is_news = present.starts ~= stored_starts or present.ends ~= stored_ends or shown_max ~= stored_limit
    if not is_written and (#marks > 0 or command == ACQUIRE and is_news and account.birth ~= 0) then
      Account.start_write(account, stamp, now)
      is_written = true
    end
    if is_written then
      if command == ACQUIRE then present.limit = shown_max end
      for _, mark in ipairs(marks) do Account.mark(account, mark[1], shown_max, mark[2]) end
      call('SET', KEYS[base + tier], Account.bytes(account), 'PX', format('%d', max(present.ends + kept_for - now, 1)))
    end
    if job ~= old_job then write_job(KEYS[base + job_key], job) end
    if command == RESET then call('DEL', KEYS[base + legacy_key]) end
    return Account.bytes(account, stamp.writer)
  end

  if command == ACQUIRE and job_key == 0 and reserves == 0 then
    local room = capacity
    for _, each in ipairs(thresholds) do
      if each.threshold ~= REFUSED then room = math.min(room, each.level - 1) end
    end
    period.admit = usual(now, span, shown_max, has_ledger, cost, room, legacy_key, plan, stamps_at)
  end

  return open, close, period, stamps_at + entries * 32
end
