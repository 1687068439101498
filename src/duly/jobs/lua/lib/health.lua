-- Keeps each job's HealthRecord as its runs begin and end. ../../health_records.py describes it.
--
-- An incident alerts once when it begins and once when it ends. It is kept apart from the inbox, so that an
-- alert which is dismissed stays so. A failure is an incident at once, in the script that records it.

local HEALTH = 'duly:health'

-- An open incident alerts again only if it has become worse.
local SEVERITY = { missed = 1, off = 1, undelivered = 1, overdue = 2, failing = 3, critical = 4 }

-- Format 1 had a hash of incidents for each job, and a notice for each incident.
local function incidents_of_format_1(name)
  local incidents, key = {}, 'duly:incidents:' .. name
  for _, old in ipairs({ 'late', 'missed', 'capped', 'failing', 'undelivered' }) do
    local since, notice = tonumber(call('HGET', key, old)), call('HGET', 'duly:notices', old .. ':' .. name)
    local kind, state = old == 'undelivered' and 'delivery' or 'work', old == 'capped' and 'failing' or old
    local found = notice and cjson.decode(notice) or { text = 'it is ' .. state }
    clear_notice(old .. ':' .. name)
    if since then
      incidents[kind] = { state = state, since = since, told = SEVERITY[state], text = found.text, run = found.run }
      if notice then notify(kind .. ':' .. name, found, false) end
    end
  end
  call('DEL', key)
  return incidents
end

-- Return a job's score in each index, or false where it is not in one.
local function scores_of(health)
  return {
    owed = health and health.owed or false,
    expected = health and health.expect and health.output + health.expect or false,
    incidents = health and next(health.incidents) and 0 or false,
  }
end

-- Return a job's record, and its stored scores.
local function load_health(name)
  local text = call('HGET', HEALTH, name)
  if not text then return { incidents = incidents_of_format_1(name) } end
  local health = cjson.decode(text)
  local stored = scores_of(health)
  -- After a clock is set back, nothing must wait for it to reach these times again.
  health.output = health.output and math.min(health.output, now)
  for _, incident in pairs(health.incidents) do incident.since = math.min(incident.since, now) end
  return health, stored
end

-- `before` has its scores as they are stored, if those are known.
local function save_health(name, health, before)
  if health then call('HSET', HEALTH, name, cjson.encode(health)) else call('HDEL', HEALTH, name) end
  for index, score in pairs(scores_of(health)) do
    if not before or before[index] ~= score then
      if score then call('ZADD', HEALTH .. ':' .. index, score, name) else call('ZREM', HEALTH .. ':' .. index, name) end
    end
  end
end

-- Open an incident, or bring it up to date. Return it, and whether it is news to the owner.
local function record_incident(health, kind, found, severity)
  local incident = health.incidents[kind] or { since = now, told = 0, state = found.state }
  if SEVERITY[found.state] >= SEVERITY[incident.state] then
    incident.state, incident.text, incident.run = found.state, found.text, found.run
  end
  local news = severity > incident.told
  incident.told, health.incidents[kind] = math.max(severity, incident.told), incident
  return incident, news
end

local function stored_notice(key)
  return cjson.decode(call('HGET', 'duly:notices', key) or '{}')
end

-- Post an incident's item, unless it was dismissed and nothing is new. Repeats of a failure are counted.
local function post_incident(key, notice, news, job, is_failure)
  local before = stored_notice(key)
  if not (news or before.at or notice.kind == 'review') then return end
  notice.at, notice.count = before.at, is_failure and (before.count or 0) + 1 or before.count
  notice.critical = notice.critical or job.urgent or nil
  notify(key, notice, news and not job.muted)
end

local function raise_incident(name, health, kind, found, job, severity)
  local incident, news = record_incident(health, kind, found, severity or SEVERITY[found.state])
  local notice = { kind = 'alert', name = name, run = incident.run, text = incident.text }
  post_incident(kind .. ':' .. name, notice, news, job, kind == 'delivery')
  return incident
end

local function close_incident(name, health, kind, text, job, run)
  local incident = health.incidents[kind]
  if not incident then return end
  health.incidents[kind] = nil
  clear_notice(kind .. ':' .. name)
  if incident.told == 0 or incident.of_provider then return end -- the provider's own recovery is told
  journal({ event = 'recovered', name = name, run = run, text = text })
  if not job.muted then
    call_back('alert', { kind = 'recovered', name = name, text = text, critical = job.urgent or nil })
  end
end

-- A run is over. If a later one is open, the job owes that one's work from now on.
local function settle_owed(health, run)
  local later = health.run and health.run ~= run.id and load_run(health.run)
  if later and not (later.ended or later.worked) then health.owed = now else health.owed, health.run = nil, nil end
  health.held_up = nil
end

-- The job has done its work, or has looked for work and found none.
local function record_done(health, run, found_work)
  local incident = health.incidents.work
  -- Time spent stuck says nothing about how long the work takes.
  if found_work and health.owed and (not incident or incident.busy) then
    -- Where runs overlap, this one began before the last was done.
    health.took = now - math.min(health.owed, run.reopened or run.started or now)
  end
  health.done = now
  settle_owed(health, run)
  if not incident then return end
  -- The run that catches up is recorded together with the missed slots, so it does not show that they have stopped.
  if incident.state == 'missed' and run.created <= incident.since then return end
  -- A run that found no work shows nothing about a step that it did not reach.
  if not found_work and incident.address and not get(run, 'step:' .. incident.address) then
    incident.untried = true
    return
  end
  close_incident(run.name, health, 'work', 'it works again', run.job, run.id)
end

local function record_output(health, run)
  health.output = now
  close_incident(run.name, health, 'output', 'it has put something out again', run.job, run.id)
end

-- One item stands for all of a job's runs that wait for review. Only the latest slot is worth retrying,
-- but any other run has input of its own.
local function put_under_review(run, notice, news)
  local key, is_plain_slot = 'review:' .. run.name, run.slot and not (run.after or run.filled)
  if is_plain_slot then call('ZREMRANGEBYSCORE', NOTICE_RUNS .. key, 0, 0) end
  call('ZADD', NOTICE_RUNS .. key, is_plain_slot and 0 or now, run.id)
  clear_notice('work:' .. run.name)
  notice.kind = 'review'
  post_incident(key, notice, news, run.job, true)
end

local function take_from_review(run)
  local key = 'review:' .. run.name
  clear_notice('review:' .. run.id) -- of format 1
  if call('ZREM', NOTICE_RUNS .. key, run.id) == 0 then return end
  local notice = stored_notice(key)
  notice.run, notice.count = call('ZRANGE', NOTICE_RUNS .. key, -1, -1)[1], math.max(1, (notice.count or 1) - 1)
  if notice.run then notify(key, notice, false) else clear_notice(key) end
end

local function record_failure(health, run)
  local policy, text, before = run.job.on_failure, 'it is failing', health.incidents.work
  if policy == 'review' then
    text = 'the run failed, and waits for review'
  elseif policy == 'alert' then
    local tries = run.tries or (run.failed and load_step(run, run.failed) or {}).tries or 1
    text = 'critical: it failed after ' .. tries .. (tries > 1 and ' tries' or ' try')
  end
  -- The step that failed before has not been tried since, so a failure of another is a new outage.
  if before and before.untried and before.address ~= run.failed then health.incidents.work = nil end
  -- A cap or a provider has an alert of its own, which names the first run that it stopped. Any other job
  -- goes on owing its work, and so is reported if it is still stopped after `late_after`.
  local explained = (run.capped or run.refused) and policy ~= 'review' and policy ~= 'alert'
  -- That alert says nothing of a later failure which has a cause of its own.
  if before and before.explained and not explained then health.incidents.work = nil end
  local severity = policy == 'alert' and SEVERITY.critical or SEVERITY.failing
  local found = { state = 'failing', text = text, run = run.id }
  local incident, news = record_incident(health, 'work', found, explained and not run.alerted and 0 or severity)
  incident.address, incident.untried, incident.busy = run.failed, nil, nil
  if incident.told > 0 then settle_owed(health, run) end
  if news then incident.explained, incident.of_provider = explained or nil, explained and not run.capped or nil end
  local notice = { kind = 'alert', name = run.name, run = run.id, text = text, critical = policy == 'alert' }
  if policy == 'review' then return put_under_review(run, notice, news) end
  post_incident('work:' .. run.name, notice, news and not explained, run.job, true)
end

local function was_delivered(run)
  for _, progress in pairs(run.delivery or {}) do
    if cjson.decode(progress).state == 'delivered' then return true end
  end
end

-- Register a callback that is given a job's record and its run.
local function on_job(event, callback)
  on(event, function(run)
    if not run.job then return end
    local health, stored = load_health(run.name)
    callback(health, run)
    save_health(run.name, health, stored)
  end)
end

on_job('run_opened', function(health, run)
  if run.reopened then take_from_review(run) end
  local first = health.owed and run.semaphores and load_step(run, 'start')
  if first and first.wait == 'semaphore' then health.held_up = health.held_up or now end
  health.owed, health.run = math.min(health.owed or math.huge, math.max(now, run.due or 0)), run.id
end)

on_job('slot_missed', function(health, run)
  raise_incident(run.name, health, 'work', { state = 'missed', text = run.reason, run = run.id }, run.job)
end)

on_job('work_done', function(health, run)
  record_done(health, run, true)
  if not (run.worked or run.delivery) then record_output(health, run) end -- or else its message must arrive
end)

on_job('run_ended', function(health, run)
  if run.worked and health.run == run.id then settle_owed(health, run) end -- a retry of its delivery
  if run.state == 'failed' and run.worked then
    local found = { state = 'undelivered', text = 'its work is done, but was not delivered', run = run.id }
    raise_incident(run.name, health, 'delivery', found, run.job)
  elseif run.state == 'failed' then
    record_failure(health, run)
  elseif run.state == 'succeeded' and was_delivered(run) then
    record_output(health, run)
    close_incident(run.name, health, 'delivery', 'its messages arrive again', run.job, run.id)
  elseif run.state == 'succeeded' or run.worked then
    return
  elseif string.find(run.reason or '', '^overlap: ') then -- the run that is in its way owes the work
    health.owed, health.run, health.held_up = health.owed or now, health.run or run.id, health.held_up or now
  elseif run.state == 'skipped' and run.started then
    record_done(health, run, false)
  elseif run.state == 'cancelled' then
    settle_owed(health, run)
  end
end)

on('alert', function(alert)
  local run = alert.kind == 'alert' and alert.run and load_run(alert.run)
  while run and not run.ended and (run.capped or run.refused) do
    run.alerted = true
    put(run, 'run', run)
    run = (run.parent and load_entry(run.parent) or {}).run
  end
end)

on('run_reopened', function(run) run.alerted = nil end)

on('job_renamed', function(rename)
  local health = load_health(rename.old)
  if call('HEXISTS', HEALTH, rename.old) == 1 then
    save_health(rename.old, nil)
    save_health(rename.new, health)
  end
  for _, kind in ipairs({ 'work', 'delivery', 'output', 'off', 'review' }) do rename.notice(kind .. ':') end
  clear_notice('renamed:' .. rename.old)
end)
