-- Gives an event to one job: as a run of its own, or into a run that is still gathering.
--
-- A target has the job's name, its run's template as text, its backlog, and may be paused or
-- ordered, or have a batch (a size) or a debounce, with a wait: the most that a run may gather.

local INLINE_BYTES, BATCH_BYTES = 2048, 8 * 2 ^ 20

local function burst_key(target, event)
  local keyed = target.debounce or target.ordered
  return 'duly:burst:' .. target.name .. (target.shadow and '|shadow ' or ' ') .. (keyed and event.key or '')
end

-- The run that an event would join. `duly retry` starts a run with what it had.
local function gathering(target, event)
  local id = target.wait and call('GET', burst_key(target, event))
  local run = id and load_run(id)
  if run and not run.ending and not run.generation and run.due and run.due > now then return run end
end

local function has_room_for(target, event)
  return call('SCARD', 'duly:backlog:' .. target.name) < target.backlog or gathering(target, event)
end

local function as_value(run, name, payload)
  if #payload <= INLINE_BYTES then return payload end
  put(run, 'value:' .. name, payload)
  return '@value:' .. name
end

local function take_in(run, target, event)
  local count = (run.events or 0) + 1
  run.events = count
  if target.batch then
    run.gathered = (run.gathered or 0) + #event.payload
    put(run, 'part:events:' .. count - 1, as_value(run, 'event:' .. count, event.payload))
    put(run, 'input', '*' .. count .. ':events')
  elseif not (event.time and run.latest and event.time < run.latest) then -- it was overtaken
    run.event, run.latest = event.id, target.debounce and event.time
    put(run, 'input', as_value(run, 'event', event.payload))
  end
  if target.batch and (count >= target.batch or run.gathered > BATCH_BYTES) then
    run.due = now
  elseif target.wait then
    run.due = math.min(run.created + target.wait, now + (target.debounce or target.wait))
  end
  if run.due and run.due > now then
    call('SET', burst_key(target, event), run.id, 'PX', run.due - now + 60000)
  end
end

-- Return the id of the run that has the event.
local function give(target, event, hook)
  local paused = is_paused(target.name, target.paused)
  local run = not paused and gathering(target, event)
  if run then
    local step = load_step(run, 'start')
    take_in(run, target, event)
    step.input = get(run, 'input')
    unpark(step)
    starters.start(step)
    return run.id
  end
  local spec = cjson.decode(target.template)
  spec.id, spec.input, spec.hook, spec.event = target.name .. '@' .. event.token, 'null', hook, event.id
  if target.ordered then
    local name = 'the order of ' .. target.name .. (event.key and ' for ' .. event.key or '')
    spec.gates = spec.gates or {}
    table.insert(spec.gates, { name = name, limit = 1, rank = 0 })
  end
  run = record_run(spec)
  take_in(run, target, event)
  if paused then
    stop(run, 'skipped', 'the job is paused')
  else
    call('SADD', 'duly:backlog:' .. target.name, run.id)
    begin(run)
  end
  return run.id
end
