-- Writes Prometheus' counters, and the feeds that are sent to Sentry and to a collector of traces.
--
-- Each of the three is on until the time in its field of duly:meta. While all are off, a run costs one read.

local DURATION_BOUNDS = { 0.1, 1, 10, 60, 300, 1800, 7200 } -- seconds; subscribers.py has them too

local function subscribers()
  local due = call('HMGET', META, 'metrics', 'sentry', 'traces')
  return due[1] and tonumber(due[1]) > now, due[2] and tonumber(due[2]) > now,
    due[3] and tonumber(due[3]) > now
end

local function count_up(counter, name, amount)
  call('HINCRBY', 'duly:counters', counter .. ' ' .. name, amount)
end

local function count_ending(run)
  count_up('runs ' .. (run.missed and 'missed' or run.state), run.name, run.missed and run.slots or 1)
  if run.state ~= 'succeeded' and run.state ~= 'failed' then return end
  call('HSET', 'duly:counters', 'last ' .. run.state .. ' ' .. run.name, now)
  -- A message that is held, or a draft that waits, is no part of the work.
  local took, bound = math.max(0, (run.worked or now) - (run.reopened or run.started or now)), '+Inf'
  for _, seconds in ipairs(DURATION_BOUNDS) do
    if bound == '+Inf' and took <= seconds * 1000 then bound = seconds end
  end
  count_up('within ' .. bound, run.name, 1)
  count_up('took ms', run.name, took)
end

local function event_of(run, event)
  return {
    event = event, run = run.id, name = run.name, slot = run.slot, generation = run.generation,
    created = run.created, started = run.started, reopened = run.reopened, graph = run.graph,
  }
end

local function is_own_slot(run)
  return run.job and run.slot and not (run.reopened or run.missed or run.slots)
end

on('run_started', function(run)
  if is_own_slot(run) and select(2, subscribers()) then append_to_feed('sentry', event_of(run, 'started')) end
end)

on('run_ended', function(run)
  local metrics, sentry, traces = subscribers()
  if metrics then count_ending(run) end
  if sentry and is_own_slot(run) then append_to_feed('sentry', event_of(run, run.state)) end
  if traces and not (run.missed or run.slots) then append_to_feed('traces', event_of(run, run.state)) end
end)

-- Report only a failure that no further try follows. A child run reports its own.
on('step_failed', function(step)
  local metrics, sentry = subscribers()
  if step.child or (step.run.rewinding and not step.cleanup) then return end
  if metrics then count_up('steps failed', step.run.name, 1) end
  if not sentry or step.run.reported then return end -- Sentry's Celery integration has seen that one
  local event = event_of(step.run, 'step failed')
  event.step, event.address, event.error = step.node.name, step.address, step.error
  event.attempt, event.executor = step.attempt, step.executor
  append_to_feed('sentry', event)
end)

on('job_renamed', function(rename)
  for _, field in ipairs(call('HKEYS', 'duly:counters')) do
    local counter, name = string.match(field, '^(.* )(%S+)$')
    local move = string.find(field, '^last ') and rename.field or rename.counter
    if name == rename.old then move('duly:counters', field, counter .. rename.new) end
  end
end)
