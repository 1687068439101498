-- Record events together with their runs. Every path by which an event can come passes here, and
-- reads the one record under its id, so that none repeats another.
--
-- request: routes  each as text: hook, keep, shadow (as its file says), graphs, and the targets
--                  (see lib/bursts.lua) for when it is live and for shadow mode
--          events  each with route (an index), source (see `from`), id, type, key, time, digest,
--                  emits, variant, reason, and a token, by which a resent one gets its first answer.
--                  Its payload has a size, and if large is in a `field` of the hash `staged`
-- reply:   AdmitReply
-- memory:  refused when full

local routes = {}
for index, text in ipairs(request.routes) do
  local route = cjson.decode(text)
  for _, graph in ipairs(route.graphs) do
    if not has_graph(graph) then return cjson.encode({ unknown = true }) end
  end
  for _, targets in ipairs({ route.targets, route.shadow_targets }) do -- they may be older than a rename
    for _, target in ipairs(targets) do target.name = current_name(target.name) end
  end
  local switched = call('HGET', 'duly:hooks', route.hook)
  if not switched then call('HSET', 'duly:hooks', route.hook, '') end
  if switched == (route.shadow and 'live' or 'shadow') then route.shadow = not route.shadow end
  route.index, routes[index] = 'duly:arrivals:' .. route.hook, route
end

-- A poll that failed has dealt with nothing: the next one would have found the same again.
local function has_outcome(record)
  return record.admission == 'admitted'
    and not (record.poll and call('EXISTS', 'duly:unpolled:' .. record.poll) == 1)
end

local function start_runs(record, event, route, admission, targets)
  for _, target in ipairs(targets) do
    if not has_room_for(target, event) then return 'full' end
  end
  local started = {}
  for _, target in ipairs(targets) do started[target.name] = route_event(target, event, route.hook) end
  record.admission, record.runs, record.poll = admission, started, nil
  if event.emits and admission == 'admitted' then emit(event.emits, payload_of(event), route.keep) end
  return 'new'
end

local from = {}

-- What a filter turns away takes no key: "started" and "finished" may well share an id.
function from.filter(record)
  if record.admission then return 'passed' end
  record.admission = 'filtered'
  return 'new'
end

function from.hook(record, event, route)
  if record.digest and record.digest ~= event.digest then return 'conflict' end
  if record.digest then
    record.repeats = (record.repeats or 0) + 1
    return 'known'
  end
  record.digest, record.hooked = event.digest, now
  if has_outcome(record) then return 'known' end
  if route.shadow then return start_runs(record, event, route, 'shadow', route.shadow_targets) end
  return start_runs(record, event, route, 'admitted', route.targets)
end

function from.poll(record, event, route)
  record.polled = record.polled or now
  if has_outcome(record) then return 'known' end
  local run = load_run(event.run)
  if run.ending then return 'passed' end
  run.polled = route.keep
  put(run, 'run', run)
  as_value(run, event)
  record.admission, record.poll, record.runs = 'admitted', event.run, { [event.job] = event.run }
  return 'new'
end

function from.act(record, event, route)
  if has_outcome(record) or (event.bare and record.admission == 'filtered') then return 'known' end
  if route.shadow then return 'passed' end
  return start_runs(record, event, route, 'admitted', route.targets)
end

-- The route's targets are those that ask a person, if any is to be asked.
function from.notice(record, event, route)
  local told = record.admission == 'noticed' or (event.bare and record.admission == 'filtered')
  if told or has_outcome(record) then return 'known' end
  if route.shadow then return 'passed' end
  return start_runs(record, event, route, 'noticed', route.targets)
end

function from.replay(record, event, route)
  local before = record.runs or {}
  local outcome = start_runs(record, event, route, 'admitted', route.targets)
  record.replays = (record.replays or 0) + 1
  for job, run in pairs(before) do
    record.earlier = record.earlier or {}
    if run ~= record.runs[job] then table.insert(record.earlier, { job, run }) end
    if #record.earlier > 100 then table.remove(record.earlier, 1) end
  end
  return outcome
end

local KEPT = { 'type', 'key', 'time', 'emits', 'variant', 'reason', 'held' }

local function describe(key, record, event)
  for _, field in ipairs(KEPT) do record[field] = event[field] end
  if event.held then
    call('HDEL', key, 'payload')
  elseif event.size then
    call('HSET', key, 'payload', payload_of(event))
  end
end

local function admit_event(event, route)
  check_numbers(event)
  local key = 'duly:arrival:' .. route.hook .. ' ' .. event.id
  local text = call('HGET', key, 'record')
  local record = text and cjson.decode(text) or {}
  local outcome = record.token == event.token and 'new'
  -- An id that a filter had turned away enters the log anew with the event that passes.
  local enters = not text or record.admission == 'filtered'
  if not outcome then
    outcome = from[event.source](record, event, route)
    if outcome == 'new' then
      if enters then record.received = now end
      record.token, record.source = event.token, event.source
      if not (event.bare and record.hooked) then describe(key, record, event) end
    elseif outcome ~= 'known' then
      return { outcome = outcome }
    end
    call('HSET', key, 'record', cjson.encode(record))
    call('PEXPIRE', key, route.keep) -- anew: an id lasts for as long as its source still lists it
    if enters and outcome == 'new' then
      route.order = (route.order or now * 1000 + microseconds) + 1
      call('ZADD', route.index, route.order, event.id)
    end
  end
  return { outcome = outcome, admission = record.admission, runs = record.runs }
end

-- It stops early, or a run whose start was put off could be overtaken by a later one of its key.
local answers = {}
for index, event in ipairs(request.events) do
  if work_left < 500 then break end
  work_left = work_left - 2
  local done, answer = pcall(admit_event, event, routes[event.route])
  answers[index] = done and answer or { outcome = 'failed', why = message_of(answer) }
  if event.staged then call('UNLINK', event.staged) end
end
for _, route in ipairs(routes) do
  local old = route.order and call('ZCOUNT', route.index, '-inf', (now - route.keep) * 1000) or 0
  if old > 0 then call('ZREMRANGEBYRANK', route.index, 0, math.min(old, 500) - 1) end
  if route.order then call('PEXPIRE', route.index, route.keep) end
end
return write_and_reply({ answers = answers })
