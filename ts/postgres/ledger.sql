-- The ledger of cooper-rate-limit, version 1. Run this once, in one transaction. For another schema, replace each mention of its name.
-- Times are epoch milliseconds. Only the view quota_periods is meant to be read by others.

do $$ begin
  -- `if not exists` would need the right to create schemas, even where this one is there.
  if to_regnamespace('cooper_rate_limit') is null then create schema cooper_rate_limit; end if;
end $$;

create table cooper_rate_limit.quota_ledger (version integer primary key, created_at timestamptz not null default now());
insert into cooper_rate_limit.quota_ledger values (1);

-- The last batch of each process. One with that number or a lower one changes nothing.
create table cooper_rate_limit.quota_writers (writer bigint primary key, sequence bigint not null, written_at timestamptz not null);

create table cooper_rate_limit.quota_accounts (
  account text collate "C" primary key,
  prefix text not null,
  limiter text not null,
  tier text not null,
  unit text,
  client text collate "C" not null,
  key text,
  per text,
  part text,
  -- [key, part] as JSON, if either has a NUL.
  exact text
);
create index on cooper_rate_limit.quota_accounts (client);

-- One row for each period of an account. They never overlap.
create table cooper_rate_limit.quota_totals (
  account text collate "C",
  starts bigint,
  ends bigint not null,
  -- The latest end that it has had. Work may have been admitted until then, though an upgrade has cut it short since.
  open_until bigint not null,
  used bigint not null,
  -- The open reservations of each hour.
  reserved jsonb not null,
  -- The `max` of its last check, and when that was.
  quota bigint,
  quota_at bigint not null,
  reset_at bigint not null,
  -- What `restore` has added, and when. Earlier work that is written later takes its place.
  restored bigint not null,
  restored_at bigint not null,
  -- The account in Redis that last showed these bounds, and the first that it was counted in. 0 for none.
  birth bigint not null,
  version bigint not null,
  first_birth bigint not null,
  -- The parts of `used` that were taken over from that first account and from format 3's key, and when.
  taken bigint not null,
  legacy bigint not null,
  taken_at bigint not null,
  -- Each threshold that was reported, as [threshold, max, claim].
  marks jsonb not null,
  primary key (account, starts)
) with (fillfactor = 70);
create index on cooper_rate_limit.quota_totals (ends, account);

-- Each admission of a job, and with an author of 0 its charge.
create table cooper_rate_limit.quota_jobs (
  account text collate "C",
  job uuid,
  author bigint,
  units bigint,
  is_reserved boolean not null,
  starts bigint not null,
  time bigint not null,
  -- A later reset than these two know of has wiped it.
  until bigint not null,
  reset_at bigint not null,
  written_at timestamptz not null default now(),
  primary key (account, job, author)
);
create index on cooper_rate_limit.quota_jobs (written_at);

-- A reservation becomes the cost after a day.
create function cooper_rate_limit.quota_reserved(reserved jsonb, used bigint, now bigint) returns bigint
language sql immutable as $$
  select greatest(0, least(used, coalesce(sum(value::bigint), 0)))::bigint
  from jsonb_each_text(reserved) where key::bigint >= now / 3600000 - 24
$$;

create view cooper_rate_limit.quota_periods as
select prefix, limiter, tier, unit, client, key, case when per is not null then jsonb_build_object(per, part) end as by,
  to_timestamp(starts / 1000.0) as starts_at, to_timestamp(ends / 1000.0) as ends_at, greatest(used, 0) as used,
  cooper_rate_limit.quota_reserved(reserved, used, (extract(epoch from now()) * 1000)::bigint) as reserved, quota as "limit"
from cooper_rate_limit.quota_totals join cooper_rate_limit.quota_accounts using (account);

-- Adds to a period. `admitted` names the hour of a reservation, and `since` is when the change was made.
create function cooper_rate_limit.quota_add(
  inout p cooper_rate_limit.quota_totals, units bigint, reserved bigint, admitted bigint, since bigint
) language plpgsql immutable as $$
declare
  overlap bigint := case when since <= p.restored_at then greatest(0, least(units, p.restored)) else 0 end;
  hour bigint := admitted / 3600000;
begin
  p.used := least(p.used + units - overlap, 9007199254740991);
  p.restored := p.restored - overlap;
  if reserved <> 0 then
    select coalesce(jsonb_object_agg(key, value), '{}') into p.reserved
    from jsonb_each(p.reserved || jsonb_build_object(hour, coalesce((p.reserved ->> hour::text)::bigint, 0) + reserved))
    where value::bigint <> 0 and key::bigint >= hour - 25;
  end if;
end $$;

-- Adds what a job now costs to its period, or with a `sign` of -1 takes that out. The cost is its charge, or else that of its
-- first admission which was not refunded.
create function cooper_rate_limit.quota_count_job(of_account text, of_job uuid, sign integer, since bigint) returns void
language plpgsql as $$
declare
  charge cooper_rate_limit.quota_jobs;
  first cooper_rate_limit.quota_jobs;
  p cooper_rate_limit.quota_totals;
  cost bigint;
begin
  select * into charge from cooper_rate_limit.quota_jobs where account = of_account and job = of_job and author = 0;
  select * into first from cooper_rate_limit.quota_jobs
  where account = of_account and job = of_job and author <> 0 and units > 0 and time <= coalesce(charge.time, time)
  order by time, author limit 1;
  cost := sign * coalesce(charge.units, first.units, 0);
  if cost = 0 then return; end if;
  select * into p from cooper_rate_limit.quota_totals where account = of_account and starts = coalesce(first.starts, charge.starts);
  if coalesce(charge.reset_at, first.reset_at) < p.reset_at and coalesce(charge.until, first.until) <= p.reset_at then return; end if;
  p := cooper_rate_limit.quota_add(p, cost, case when charge.job is null and first.is_reserved then cost else 0 end, first.time, since);
  update cooper_rate_limit.quota_totals set used = p.used, reserved = p.reserved, restored = p.restored
  where account = p.account and starts = p.starts;
end $$;

-- A period as a process is answered it.
create function cooper_rate_limit.quota_reply(p cooper_rate_limit.quota_totals, is_stored boolean, now bigint) returns json
language sql stable as $$
  select json_build_array(
    p.starts, p.ends, greatest(p.used, 0),
    case when p.reserved = '{}' then 0 else cooper_rate_limit.quota_reserved(p.reserved, p.used, now) end,
    case when is_stored then p.reset_at end, p.quota, p.first_birth, p.marks
  )
$$;

-- A shortcut for the usual account, whose one entry adds units to a period that is just as its process knows it. It does for all of
-- those at once what the loop of quota_record would do, and gives their places in the batch.
-- It is planned for each call, since a plan that was made for a small table might read all of a large one.
create function cooper_rate_limit.quota_add_usual(accounts jsonb, now bigint) returns table (place bigint, reply json)
language sql set plan_cache_mode = force_custom_plan set enable_hashjoin = off set enable_mergejoin = off as $$
  update cooper_rate_limit.quota_totals as p set
    used = least(p.used + (e -> 'units')::bigint, 9007199254740991),
    version = greatest(p.version, (e -> 'version')::bigint),
    quota = case when (e -> 'is_check')::boolean and (e -> 'until')::bigint >= p.quota_at or p.quota is null
      then (e ->> 'quota')::bigint else p.quota end,
    quota_at = case when (e -> 'is_check')::boolean then greatest(p.quota_at, (e -> 'until')::bigint) else p.quota_at end
  from (
    select place, a ->> 'account' as account, a #> '{entries, 0}' as e
    from jsonb_array_elements(accounts) with ordinality as each (a, place) where a #> '{entries, 1}' is null
    offset 0
  ) as usual
  where p.account = usual.account and p.starts = (e -> 'starts')::bigint and e ->> 'kind' = 'units' and e -> 'reserved' = '0'
    and (p.ends, p.birth, p.reset_at) = ((e -> 'ends')::bigint, (e -> 'birth')::bigint, (e -> 'reset_at')::bigint)
    and p.birth <> 0 and p.first_birth <> 0 and p.restored_at < (e -> 'since')::bigint
  returning place, cooper_rate_limit.quota_reply(p, true, now)
$$;

-- Takes one batch of a process, and gives each entry's period as it then is. src/ledger.rs says what the fields mean.
create function cooper_rate_limit.quota_record(batch jsonb) returns text
language plpgsql set lock_timeout = '8s' set enable_seqscan = off set jit = off as $$
declare
  hour constant bigint := 3600000;
  made_at constant bigint := batch -> 'now';
  number constant bigint := batch -> 'sequence';
  accounts constant jsonb := batch -> 'accounts';
  names text[];
  since bigint;
  last bigint;
  is_new boolean := false;
  e record;
  p cooper_rate_limit.quota_totals;
  moment bigint;
  next_start bigint;
  exists_now boolean;
  is_newer boolean;
  is_upgrade boolean;
  is_wiped boolean;
  -- Each reply, and the place of its account in the batch.
  replies json[];
  places bigint[];
begin
  select extract(epoch from created_at) * 1000 into strict since from cooper_rate_limit.quota_ledger where version = 1;
  select sequence into last from cooper_rate_limit.quota_writers where writer = (batch -> 'writer')::bigint;
  if number > coalesce(last, 0) then
    insert into cooper_rate_limit.quota_writers as w values ((batch -> 'writer')::bigint, number, now())
    on conflict (writer) do update set sequence = number, written_at = now() where w.sequence < number;
    is_new := found;
  end if;

  if is_new then
    -- An account's row is the lock for all that it has. Every process takes these in one order, so none deadlocks.
    names := array(select jsonb_array_elements(accounts) ->> 'account');
    if (select count(*) from cooper_rate_limit.quota_accounts where account = any (names)) < cardinality(names) then
      insert into cooper_rate_limit.quota_accounts
      select a.account, batch ->> 'prefix', a.limiter, a.tier, a.unit, a.client, a.key, a.per, a.part, a.exact
      from jsonb_to_recordset(accounts)
        as a (account text, limiter text, tier text, unit text, client text, key text, per text, part text, exact text, entries jsonb)
      where a.entries @? '$[*] ? (@.kind != "read")'
      order by a.account collate "C" on conflict do nothing;
    end if;
    perform from cooper_rate_limit.quota_accounts where account = any (names) order by account for no key update;
    select array_agg(place), array_agg(reply) into places, replies from cooper_rate_limit.quota_add_usual(accounts, made_at);
  end if;

  for e in
    select rest.place, a.account collate "C" as account, each.*
    from (select generate_series(1, jsonb_array_length(accounts)) except select unnest(places)) as rest (place),
      jsonb_to_record(accounts -> (rest.place::integer - 1)) as a (account text, entries jsonb),
      rows from (jsonb_to_recordset(a.entries) as (
        starts bigint, ends bigint, is_given boolean, birth bigint, reset_at bigint, version bigint, moment bigint, time bigint,
        since bigint, until bigint, quota bigint, is_check boolean, is_current boolean, kind text, units bigint, reserved bigint,
        legacy bigint, job uuid, step text, author bigint, is_reserved boolean, threshold bigint, max bigint, claim bigint
      )) with ordinality as each
    order by rest.place, each.ordinality
  loop
    -- Find the period: the one with the entry's start, or else the last that began by its moment.
    moment := greatest(e.starts, least(e.moment, e.ends - 1));
    select * into p from cooper_rate_limit.quota_totals where account = e.account and starts = e.starts;
    if not found or moment >= p.open_until then
      select * into p from cooper_rate_limit.quota_totals where account = e.account and starts <= moment order by starts desc limit 1;
      -- An upgrade may start before work that Redis had admitted in the old period. That work stays there.
      if e.is_current and e.birth <> 0 and p.first_birth = e.birth and p.starts > e.starts then
        moment := p.starts - 1;
        select * into p from cooper_rate_limit.quota_totals where account = e.account and starts <= moment order by starts desc limit 1;
      end if;
    end if;
    exists_now := found;
    is_newer := e.reset_at > p.reset_at or e.birth <> 0 and (p.birth = 0 or e.birth = p.birth and e.version > p.version);

    -- Where bounds differ the older stand, unless the account that had them, or a billing system, has changed them since.
    if not exists_now or p.starts <> e.starts or p.ends <> e.ends then
      select min(starts) into next_start from cooper_rate_limit.quota_totals
      where account = e.account and starts > coalesce(p.starts, moment);
      is_upgrade := exists_now and e.starts > p.starts + hour and e.starts < p.ends
        and (e.is_given or is_newer and e.birth = p.birth);
      if is_upgrade then
        p.ends := e.starts;
        update cooper_rate_limit.quota_totals set ends = p.ends
        where account = e.account and starts = p.starts and is_new and e.kind <> 'read';
      elsif is_newer and (p.starts = e.starts or moment < p.ends) then
        p.ends := least(e.ends, next_start);
      elsif e.is_given and abs(e.starts - p.starts) <= hour then
        p.ends := least(greatest(p.ends, e.ends), next_start);
      end if;
      p.open_until := greatest(p.open_until, p.ends);
      if not exists_now or moment >= (case when p.starts = e.starts then p.open_until else p.ends end) then
        p := row(e.account, greatest(e.starts, p.ends), least(e.ends, next_start), least(e.ends, next_start),
          0, '{}', null, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, '[]');
        exists_now := false;
      end if;
    end if;

    if is_new and e.kind <> 'read' then
      if e.birth <> 0 and (not exists_now or is_newer or e.birth <> p.birth and p.starts = e.starts and p.ends = e.ends) then
        p.birth := e.birth;
        p.version := e.version;
      end if;
      if e.reset_at > p.reset_at then
        p := row(p.account, p.starts, p.ends, p.open_until, 0, '{}', p.quota, p.quota_at, e.reset_at, 0, 0,
          p.birth, p.version, 0, 0, 0, 0, p.marks);
      end if;
      is_wiped := e.reset_at < p.reset_at and e.until <= p.reset_at;
      if p.first_birth = 0 then p.first_birth := e.birth; end if;
      if e.is_check and e.until >= p.quota_at then
        p.quota := e.quota;
        p.quota_at := e.until;
      elsif p.quota is null then
        p.quota := e.quota;
      end if;

      if e.kind = 'threshold' then
        if not exists (select from jsonb_array_elements(p.marks) as m where (m -> 0)::bigint = e.threshold and (m -> 1)::bigint >= e.max) then
          p.marks := p.marks || jsonb_build_array(jsonb_build_array(e.threshold, e.max, e.claim));
        end if;
      elsif is_wiped then
        null;
      elsif e.kind = 'units' then
        p := cooper_rate_limit.quota_add(p, e.units, e.reserved, e.time, e.since);
      elsif e.kind = 'restore' then
        p.restored := p.restored + greatest(e.units - p.used, 0);
        p.restored_at := e.since;
        p.used := greatest(p.used, e.units);
      elsif e.kind = 'take_over' then
        -- A later account may hold a count that was put back, which the ledger has already.
        p.used := p.used - p.taken - p.legacy;
        if e.birth = p.first_birth and e.until >= p.taken_at then
          p.taken := e.units;
          p.legacy := coalesce(nullif(e.legacy, 0), p.legacy);
          p.taken_at := e.until;
        end if;
        p.legacy := greatest(p.legacy, e.legacy);
        p.used := p.used + p.taken + p.legacy;
      end if;

      if exists_now then
        update cooper_rate_limit.quota_totals set ends = p.ends, open_until = p.open_until, used = p.used, reserved = p.reserved,
          quota = p.quota, quota_at = p.quota_at, reset_at = p.reset_at, restored = p.restored, restored_at = p.restored_at,
          birth = p.birth, version = p.version, first_birth = p.first_birth, taken = p.taken, legacy = p.legacy,
          taken_at = p.taken_at, marks = p.marks
        where account = e.account and starts = p.starts;
      else
        insert into cooper_rate_limit.quota_totals values (p.*);
        exists_now := true;
      end if;

      if e.kind = 'job' then
        -- After a day, its id names a new job.
        delete from cooper_rate_limit.quota_jobs where account = e.account and job = e.job and e.step <> 'settlement'
          and (select max(until) from cooper_rate_limit.quota_jobs where account = e.account and job = e.job) + 24 * hour <= e.until;
        perform cooper_rate_limit.quota_count_job(e.account, e.job, -1, e.since);
        if e.step = 'settlement' then
          -- Only a debt counts again after a reset.
          update cooper_rate_limit.quota_jobs set units = e.units, is_reserved = e.is_reserved,
            until = case when e.units > units then e.since else until end
          where account = e.account and job = e.job and author = e.author;
        else
          insert into cooper_rate_limit.quota_jobs
          values (e.account, e.job, e.author, e.units, e.is_reserved, p.starts, e.until, e.until, e.reset_at) on conflict do nothing;
        end if;
        perform cooper_rate_limit.quota_count_job(e.account, e.job, 1, e.since);
        select * into p from cooper_rate_limit.quota_totals where account = e.account and starts = p.starts;
      end if;
    end if;

    replies := array_append(replies, cooper_rate_limit.quota_reply(p, exists_now, made_at));
    places := array_append(places, e.place);
  end loop;

  if is_new then
    delete from cooper_rate_limit.quota_jobs where ctid = any (array(
      select ctid from cooper_rate_limit.quota_jobs where written_at < now() - interval '7 days' limit 4000 for update skip locked
    ));
  end if;
  if is_new and last is null then
    delete from cooper_rate_limit.quota_writers where writer = any (array(
      select writer from cooper_rate_limit.quota_writers where written_at < now() - interval '7 days' for update skip locked
    ));
  end if;
  return json_build_object('since', since, 'missing', greatest((batch -> 'confirmed')::bigint - last, 0), 'periods', array(
    select reply from unnest(places, replies) with ordinality as each (place, reply, turn) order by place, turn
  ));
end $$;
