-- A run's beginning and end.
--
-- stop() decides how a run ends. It closes once its cleanup (error handlers, then undo steps, last
-- first) has run, and cleanup starts only when no other step is running.

local function begin(run)
  local address = (run.gates or run.due) and 'start' or '0'
  call('ZADD', OPEN, now, run.id)
  enter(run, address, get(run, 'input'), run.era)
end

-- `spec` has the id, name, graph and input, and may have a slot, gates, a priority and more.
local function record_run(spec)
  local run = track(spec.id, spec)
  use_graphs(spec, 1)
  put(run, 'input', spec.input)
  if spec.followers then put(run, 'followers', spec.followers) end
  run.id, run.input, run.followers, run.created = nil, nil, nil, now
  if run.delay then run.due, run.delay = now + run.delay, nil end
  -- The microseconds order runs that share a millisecond, and `changed` those of one script.
  local order = now * 1000 + microseconds + #changed
  call('ZADD', RUNS, order, run.id)
  call('ZADD', 'duly:runs:' .. run.name, order, run.id)
  if run.slots then call('ZADD', 'duly:ranges:' .. run.name, run.slot, run.id) end
  return run
end

local function has_graph(graph)
  return call('HEXISTS', 'duly:graph:' .. graph, 'text') == 1
end

local OF_ONE_GENERATION = {
  'ending', 'ended', 'output', 'error', 'failed', 'reason', 'cleanups', 'cleaning', 'unclean',
  'listed', 'due', 'expires', 'missed', 'slots', 'last_slot', 'following', 'worked', 'capped',
}

-- Start the next generation of an ended run. Steps whose names are in `redo` run anew.
local function reopen(run, redo, anew)
  call('ZREM', 'duly:ended:' .. run.state, run.id)
  run.generation, run.redo, run.reopened = (run.generation or 0) + 1, redo, now
  for _, field in ipairs(OF_ONE_GENERATION) do run[field] = nil end
  for _, gate in ipairs(run.gates or {}) do
    gate.overlap = nil
    run.guarded = run.guarded or gate.lock -- it takes its lock again, which its milestone had given up
  end
  if run.job then clear_notice('review:' .. run.id) end
  run.tries, run.stranded = nil, nil
  if anew then run.era = run.generation end
  begin(run)
end

-- A run's value, in a form that the readers of another run can follow.
local function lend(child, value)
  return string.match(value, '^[@*+>(]') and '>' .. #child.id .. ':' .. child.id .. value or value
end

local function hear_child(step, child)
  if child.state == 'succeeded' then return finish(step, lend(child, child.output)) end
  if child.state == 'skipped' then return skip(step, child.reason) end
  local cancelled = 'Child run ' .. child.id .. ' was cancelled: ' .. (child.reason or '')
  fail(step, child.error and lend(child, child.error)
    or fault('celery.exceptions', 'TaskRevokedError', cancelled))
end

-- A running total for each quarter of an hour, so that the count for any days takes two reads.
local function count_skip(run)
  local key, quarter = 'duly:skips:' .. run.name, math.floor(now / 900000)
  local total = (call('ZRANGE', key, -1, -1)[1] or 0) + 1
  call('ZREMRANGEBYSCORE', key, quarter, '+inf')
  call('ZADD', key, quarter, total)
  call('ZREMRANGEBYRANK', key, 0, -20001)
  call('PEXPIRE', key, 400 * 86400000)
end

-- The work is done and stands, whatever becomes of its delivery: a held message or a waiting draft
-- blocks no later run, and a rejected one undoes nothing.
function starters.milestone(step)
  local run, passed_before = step.run, step.output ~= nil
  local outdated = outdated_state(run)
  if outdated then return fail(step, state_conflict(outdated), true) end
  run.worked, run.output, run.cleanups, run.guarded = now, step.input, nil, nil
  save_state(run)
  if run.job and not passed_before then jobs.worked(run) end
  if run.gates then free_gates(load_step(run, 'start')) end
  finish(step, step.input, passed_before and (step.made or 0) or nil)
end

local function close(run)
  run.state, run.ended, closed[run] = run.ending, now, true
  if run.state ~= 'succeeded' then
    call('ZADD', 'duly:ended:' .. run.state, now, run.id)
    -- One that never started was paused, missed or overlapped, which is no saving.
    if run.state == 'skipped' and run.started and not run.spend then count_skip(run) end
  else
    save_state(run)
  end
  if run.job or run.state == 'failed' then journal_run(run, run.missed and 'missed' or run.state) end
  watch.ending(run)
  if run.job then jobs.ended(run) end
  local step = run.parent and load_entry(run.parent)
  if step and step.wait == 'child' then
    -- Through the timers when the budget is spent, so that a deep family ends in short scripts.
    budget = budget - 10
    if budget <= 0 then
      step.due = now
      save(step)
      return set_timer(step.entry, now)
    end
    unpark(step)
    if live(step) or run.state == 'succeeded' then hear_child(step, run) else abandon(step) end
    review(step.run)
  end
end

-- Take an ending run's steps out of their waits. Return false if there are more.
local function clear_waits(run)
  local parked, cursor = 'duly:parked:' .. run.id, run.cursor or '0'
  if budget <= 0 then return false end
  repeat
    local page = call('SSCAN', parked, cursor, 'COUNT', 100)
    cursor = page[1]
    for _, entry in ipairs(page[2]) do
      budget = budget - 3
      local step = load_entry(entry)
      if step.wait == 'child' and not live(step) then
        local child = load_run(step.child)
        if child.running then call('SADD', CANCELLING, child.id) end
        stop(child, 'cancelled', 'its parent ' .. run.id .. ' was stopped')
      elseif (step.wait or step.granted) and not live(step) then
        if step.wait then unpark(step) end
        abandon(step)
      end
    end
  until cursor == '0' or budget <= 0
  run.cursor = cursor ~= '0' and cursor or nil
  return not run.cursor
end

-- Take an ending run as far towards its end as it can go now.
function review(run)
  if not run.ending or run.cleaning then return end
  put(run, 'run', run)
  if run.unswept then
    run.unswept = nil
    if (run.parked or run.granted) and not clear_waits(run) then
      run.unswept = true
      set_timer('run ' .. run.id, now)
    end
    if run.cleaning then return end -- a child that ended at once has brought us here already
  end
  local cleans = (run.ending == 'failed' or run.ending == 'cancelled') and not run.ended
  local busy = run.running or run.parked or run.granted
  if cleans and busy and (run.cleanups or run.careful or run.ending == 'cancelled') then return end
  if not busy then call('SREM', CANCELLING, run.id) end
  if cleans and run.cleanups then
    local cleanup = get_table(run, 'cleanup:' .. run.cleanups)
    run.cleaning = ticket()
    tally(run, 'cleanups', -1)
    if cleanup.undoes then
      local step = load_step(run, cleanup.undoes)
      step.undone = true
      save(step)
    end
    return enter(run, cleanup.address, cleanup.input, run.generation, run.cleaning)
  end
  if run.again then return jobs.rewind(run) end
  if not run.ended then close(run) end
  -- A failed run closes at once, but keeps its lock until its last step or child has stopped.
  local holder = run.gates and not busy and load_step(run, 'start')
  if holder then free_gates(holder) end
end

function stop(run, ending, reason)
  if run.ending then return end
  local outdated = ending == 'succeeded' and outdated_state(run)
  if outdated then ending, run.error, run.output = 'failed', state_conflict(outdated), nil end
  run.ending, run.reason, run.unswept = ending, reason, true
  if ending == 'cancelled' and run.running then call('SADD', CANCELLING, run.id) end
  review(run)
end
