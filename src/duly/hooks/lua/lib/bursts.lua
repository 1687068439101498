-- Gives an event to one job: as a run of its own, or into a run that is still gathering.
--
-- A target has the job's name, its run's template as text, its backlog (in runs) and room (in
-- bytes). It may be paused or ordered, or have a batch (a size) or a debounce, with a wait: the most
-- that a run may gather.

local BATCH_BYTES = 8 * 2 ^ 20

local function payload_of(event)
  return event.payload or call('HGET', event.staged, event.field)
end

-- Return an event's payload as a value of a run. The first run to take a large one holds it for the
-- event log too, so that it leaves Redis when that run does.
local function as_value(run, event)
  if not event.staged then return event.payload end
  if call('COPY', event.staged, run.key) == 1 then
    call('PERSIST', run.key)
  else -- no command moves a field into a hash that exists
    put(run, event.field, payload_of(event))
  end
  event.held = event.held or { run.id, '@' .. event.field }
  return '@' .. event.field
end

-- Events that ask for different things, such as another destination, never share a run.
local function burst_key(target, event)
  local keyed = target.debounce or target.ordered
  local name = target.name .. (target.shadow and '|shadow' or '') .. (event.variant or '')
  return 'duly:burst:' .. name .. ' ' .. (keyed and event.key or '')
end

local function start_anew(run)
  local step = load_step(run, 'start')
  step.input = get(run, 'input')
  unpark(step)
  starters.start(step)
end

-- The run that an event would join. `duly retry` starts a run with what it had.
local function gathering(target, event)
  local id = target.wait and call('GET', burst_key(target, event))
  local run = id and load_run(id)
  local step = run and not run.ending and not run.generation and load_step(run, 'start')
  if not step or step.wait ~= 'timer' then return end
  if run.due > now then return run end
  start_anew(run) -- no worker has swept since it fell due, and the next one must not overtake it
end

local function has_room_for(target, event)
  if (tonumber(call('HGET', 'duly:backlogs', target.name)) or 0) >= target.room then return false end
  return call('SCARD', 'duly:backlog:' .. target.name) < target.backlog or gathering(target, event)
end

local function add_event(run, target, event, paused)
  local count, value = (run.events or 0) + 1, as_value(run, event)
  run.events = count
  if not paused and (target.batch or event.staged) then
    run.gathered = (run.gathered or 0) + event.size
    call('HINCRBY', 'duly:backlogs', target.name, event.size)
  end
  if target.batch then
    put(run, 'part:events:' .. count - 1, value)
    put(run, 'input', '*' .. count .. ':events')
  elseif not (event.time and run.latest and event.time < run.latest) then -- it was overtaken
    run.event, run.latest = event.id, target.debounce and event.time
    put(run, 'input', value)
  end
  if paused or not target.wait then return end
  local full = target.batch and (count >= target.batch or run.gathered > BATCH_BYTES)
  run.due = full and now or math.min(run.created + target.wait, now + (target.debounce or target.wait))
  if run.due <= now then return end
  -- Where order matters, the key outlasts an outage of the workers.
  local lasts = run.due - now + (target.ordered and 30 * 86400000 or 60000)
  call('SET', burst_key(target, event), run.id, 'PX', lasts)
end

-- Return the id of the run that has the event.
local function route_event(target, event, hook)
  local paused = is_paused(target.name, target.paused)
  local run = not paused and gathering(target, event)
  if run then
    add_event(run, target, event)
    start_anew(run)
    return run.id
  end
  local spec = cjson.decode(target.template)
  set_name(spec, target.name)
  spec.id, spec.input, spec.hook, spec.event = target.name .. '@' .. event.token, 'null', hook, event.id
  if target.ordered then
    local name = 'order:' .. target.name .. (event.key and '|' .. event.key or '')
    spec.semaphores = spec.semaphores or {}
    table.insert(spec.semaphores, { kind = 'order', name = name, limit = 1, rank = 0 })
  end
  run = record_run(spec)
  add_event(run, target, event, paused)
  if paused then
    stop_run(run, 'skipped', 'the job is paused')
  else
    call('SADD', 'duly:backlog:' .. target.name, run.id)
    start_run(run)
  end
  return run.id
end
