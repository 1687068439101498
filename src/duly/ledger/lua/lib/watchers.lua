-- Telling those who watch: Prometheus' counters, and the feeds (see feeds.py).
--
-- A watcher is on until the time in its field of META. While all are off, a run costs one read.

local watch = {}

do -- a Lua function has room for 200 locals, and the whole library is one function
  local DURATION_BOUNDS = { 0.1, 1, 10, 60, 300, 1800, 7200 } -- seconds; watchers.py has them too
  local FEED_LENGTH = 100000 -- for a deployment in which its reader never runs

  function watch.feed(name, event)
    event.at = now
    call('XADD', 'duly:feed:' .. name, 'MAXLEN', '~', FEED_LENGTH, '*', 'event', cjson.encode(event))
  end

  local function watchers()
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

  local function sighting(run, event)
    return {
      event = event, run = run.id, name = run.name, slot = run.slot, generation = run.generation,
      created = run.created, started = run.started, reopened = run.reopened, graph = run.graph,
    }
  end

  local function is_own_slot(run)
    return run.job and run.slot and not (run.reopened or run.missed or run.slots)
  end

  function watch.start(run)
    if is_own_slot(run) and select(2, watchers()) then watch.feed('sentry', sighting(run, 'started')) end
  end

  function watch.ending(run)
    local metrics, sentry, traces = watchers()
    if metrics then count_ending(run) end
    if sentry and is_own_slot(run) then watch.feed('sentry', sighting(run, run.state)) end
    if traces and not (run.missed or run.slots) then watch.feed('traces', sighting(run, run.state)) end
  end

  -- Only for a failure that no further try follows. That of a child run is its own step's to tell.
  function watch.failure(step)
    local metrics, sentry = watchers()
    if step.child or (step.run.again and not step.cleanup) then return end
    if metrics then count_up('steps failed', step.run.name, 1) end
    if not sentry then return end
    local event = sighting(step.run, 'step failed')
    event.step, event.address, event.error = step.node.name, step.address, step.error
    event.attempt, event.executor = step.attempt, step.executor
    watch.feed('sentry', event)
  end
end
