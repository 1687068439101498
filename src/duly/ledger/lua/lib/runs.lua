-- A run's beginning and end.
--
-- stop_run() decides how a run ends. Once none of its steps is running, its cleanup runs: error handlers,
-- and then undo steps, latest first, and at any end its finalizer. After that,
-- close_run() makes the end visible.
--
-- exports: start_run, record_run, inherit, has_graph, OF_ONE_GENERATION, reopen, as_reference
-- exports: take_child_result, is_paused, follower_id, close_run

local function start_run(run)
  local address = (run.semaphores or run.due) and 'start' or '0'
  call('ZADD', OPEN, now, run.id)
  enter(run, address, get(run, 'input'), run.input_generation)
  if run.job and not run.ended then call_back('run_opened', run) end
end

-- `spec` is a RunSpec; see records.py.
local function record_run(spec)
  local run = cache_run(spec.id, spec)
  use_graphs(spec, 1)
  put(run, 'input', spec.input)
  if spec.followers then put(run, 'followers', spec.followers) end
  if spec.messages then store_messages(run, spec.messages) end
  run.id, run.input, run.followers, spec.messages, run.created = nil, nil, nil, nil, now
  if run.delay then run.due, run.delay = now + run.delay, nil end
  -- The microseconds order runs that share a millisecond, and `changed` those of one script.
  local order = now * 1000 + microseconds + #changed
  call('ZADD', RUNS, order, run.id)
  call('ZADD', 'duly:runs:' .. run.name, order, run.id)
  if run.slots then call('ZADD', 'duly:ranges:' .. run.name, run.slot, run.id) end
  return run
end

-- Give a run that is to be recorded the tenant and the tags of the one that starts it. Return how many tags it has.
local function inherit(spec, from)
  spec.fair = spec.fair or from.fair
  if not from.tags then return 0 end
  local tags, count = spec.tags or {}, 0
  for name, value in pairs(from.tags) do tags[name] = tags[name] or value end
  for _ in pairs(tags) do count = count + 1 end
  spec.tags = tags
  return count
end

local function has_graph(graph)
  return call('HEXISTS', 'duly:graph:' .. graph, 'text') == 1
end

local OF_ONE_GENERATION = {
  'ending', 'ended', 'output', 'error', 'failed', 'reason', 'failures', 'cleanups', 'cleaning', 'handling', 'unclean',
  'enqueued', 'due', 'expires', 'missed', 'slots', 'last_slot', 'following', 'worked', 'reported', 'finalized',
  'graceful', 'failed_items', 'ready_cursor',
}

-- Start the next generation of an ended run. Steps whose names are in `redo` run anew.
local function reopen(run, redo, new_input)
  call('ZREM', 'duly:unsaved', run.id)
  if call('ZREM', 'duly:saved', run.id) == 1 then
    call('ZADD', RUNS, call('ZSCORE', 'duly:runs:' .. run.name, run.id) or run.created * 1000, run.id)
  end
  run.idle_since = run.idle_since or run.started and run.ended
  run.generation, run.redo, run.reopened = (run.generation or 0) + 1, redo, now
  for _, field in ipairs(OF_ONE_GENERATION) do run[field] = nil end
  call_back('run_reopened', run)
  for _, semaphore in ipairs(run.semaphores or {}) do
    semaphore.overlap = nil
    run.exclusive = run.exclusive or semaphore.kind == 'lock' or nil -- its milestone had released the lock
  end
  run.tries, run.host_lost = nil, nil
  if new_input then run.input_generation = run.generation end
  start_run(run)
end

-- Return one of a run's values in a form that can be read from another run; see values.py.
local function as_reference(child, value)
  return string.match(value, '^[@*+>(]') and '>' .. #child.id .. ':' .. child.id .. value or value
end

local function take_child_result(step, child)
  if child.state == 'succeeded' then return finish(step, as_reference(child, child.output)) end
  if child.state == 'skipped' then return skip(step, child.reason) end
  local cancelled = 'Child run ' .. child.id .. ' was cancelled: ' .. (child.reason or '')
  fail(step, child.error and as_reference(child, child.error)
    or make_error('celery.exceptions', 'TaskRevokedError', cancelled))
end

local function is_paused(name, in_file)
  return in_file or call('SISMEMBER', 'duly:paused', name) == 1
end

-- A follower's id ends in the slot or the id that started the sequence, so it too is recorded only once.
local function follower_id(run, name)
  return name .. '@' .. (id_suffix(run) or run.id)
end

-- Followers are the runs of the jobs that come `after` this one.
local function start_followers(run, output)
  for _, spec in ipairs(get_table(run, 'followers') or {}) do
    spec.id, spec.slot, spec.input = follower_id(run, spec.name), run.slot, as_reference(run, output)
    spec.after, spec.restored = run.id, run.restored -- it too may have run since the backup
    if not is_recorded(spec) then
      inherit(spec, run)
      local follower = record_run(spec)
      if is_paused(spec.name, spec.job.paused) then
        stop_run(follower, 'skipped', 'the job is paused')
      else
        start_run(follower)
      end
    end
  end
end

local function work_done(run)
  if not run.job then return end
  call_back('work_done', run)
  if not run.job.holds_followers then start_followers(run, run.output) end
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

-- A milestone marks a run's work as done, whatever becomes of the steps after it. It saves the run's state,
-- starts its followers and releases its semaphores, so a message that waits blocks no later run.
-- A job whose output may need approval has a second one after that, which starts the followers instead.
function starters.milestone(step)
  local run, passed_before = step.run, step.output ~= nil
  if run.worked and run.job and run.job.holds_followers then
    if not passed_before then start_followers(run, step.input) end
    return finish(step, step.input, passed_before and (step.output_generation or 0) or nil)
  end
  local outdated = outdated_state(run)
  if outdated then return fail(step, state_conflict(outdated), true) end
  run.worked, run.output, run.cleanups, run.exclusive = now, step.input, nil, nil
  save_state(run)
  if not passed_before then work_done(run) end
  if run.semaphores then release_semaphores(load_step(run, 'start')) end
  finish(step, step.input, passed_before and (step.output_generation or 0) or nil)
end

local function close_run(run)
  run.state, run.ended, closed[run] = run.ending, now, true
  if run.state ~= 'succeeded' then
    -- Count only the runs that looked for work and found none, not those that were paused or missed.
    if run.state == 'skipped' and run.started and not run.spend then count_skip(run) end
  else
    save_state(run)
  end
  if run.job or run.state == 'failed' then journal_run(run, run.missed and 'missed' or run.state) end
  call_back('run_ended', run)
  if run.state == 'succeeded' and not run.worked then work_done(run) end
  local step = run.parent and load_entry(run.parent)
  if step and step.wait == 'child' then
    -- Through the timers when this script has done its share of work, so that a deep family ends in short scripts.
    work_left = work_left - 10
    if work_left <= 0 then
      step.due = now
      save(step)
      return set_timer(step.entry, now)
    end
    unpark(step)
    if is_live(step) or run.state == 'succeeded' then take_child_result(step, run) else abandon(step) end
    advance_ending(step.run)
  end
end

-- Cancel the parked steps of an ending run. Return false if there are more than this script has time for.
local function clear_waits(run)
  local parked, cursor = 'duly:parked:' .. run.id, run.cursor or '0'
  if work_left <= 0 then return false end
  repeat
    local page = call('SSCAN', parked, cursor, 'COUNT', 100)
    cursor = page[1]
    for _, entry in ipairs(page[2]) do
      work_left = work_left - 3
      local step = load_entry(entry)
      if step.wait == 'child' and not is_live(step) then
        local child = load_run(step.child)
        local was_graceful = child.graceful
        child.graceful = run.graceful and (was_graceful or not child.ending) or nil
        if child.running and not run.graceful then call('SADD', CANCELLING, child.id) end
        if was_graceful and not run.graceful then
          child.clearing_waits = true
          advance_ending(child)
        end
        stop_run(child, 'cancelled', 'its parent ' .. run.id .. ' was stopped')
      elseif (step.wait or step.granted) and not is_live(step) then
        if step.wait then unpark(step) end
        abandon(step)
      end
    end
  until cursor == '0' or work_left <= 0
  run.cursor = cursor ~= '0' and cursor or nil
  return not run.cursor
end

-- Take a cancelled run's steps out of their ready queues. A worker would drop them, but there may be none, and
-- until then they count as work that waits. Return false if there are more than this script has time for.
local function clear_ready(run)
  local cursor = run.ready_cursor or '0'
  while run.enqueued and (run.ending == 'cancelled' or run.ending == 'skipped') do
    if work_left <= 0 then return false end
    local page = call('HSCAN', run.key, cursor, 'MATCH', 'step:*', 'COUNT', 100)
    for index = 1, #page[2], 2 do
      work_left = work_left - 1
      local step = load_step(run, string.sub(page[2][index], #'step:' + 1))
      if step and step.enqueued and step.generation == run.generation and not is_live(step) then
        local ready_queue = ready_queue_of(step)
        if call('ZREM', 'duly:ready:' .. ready_queue, step.entry) == 1 then touched_queues[ready_queue] = true end
        dequeue(step)
        mark_granted(step, nil)
        abandon(step)
      end
    end
    cursor, run.ready_cursor = page[1], page[1]
    if cursor == '0' then break end
  end
  run.ready_cursor = nil
  return true
end

-- Take an ending run as far towards its end as it can go now.
function advance_ending(run)
  if run.cleaning or not (run.ending or run.clearing_waits) then return end
  put(run, 'run', run)
  if run.clearing_waits then
    run.clearing_waits = nil
    if (run.parked or run.granted) and not clear_waits(run) or not clear_ready(run) then
      run.clearing_waits = true
      set_timer('run ' .. run.id, now)
    end
    if run.cleaning then return end -- a child that ended at once has brought us here already
    if not run.ending then return end -- it was only clearing up after the loser of a race
  end
  local cleans = (run.ending == 'failed' or run.ending == 'cancelled') and not run.ended
  local busy = run.running or run.parked or run.granted
  if cleans and busy and (run.cleanups or run.failures or run.awaits_steps or run.ending == 'cancelled') then return end
  if not busy then call('SREM', CANCELLING, run.id) end
  if cleans and run.failures then
    local step = load_step(run, get(run, 'failure:' .. run.failures))
    add_to(run, 'failures', -1)
    push_handlers(step.handlers, step.stopped_by and load_step(run, step.stopped_by) or step)
  end
  if cleans and run.cleanups then
    local cleanup = get_table(run, 'cleanup:' .. run.cleanups)
    run.cleaning, run.handling = next_sequence(), cleanup.handles
    add_to(run, 'cleanups', -1)
    if cleanup.undoes then
      local step = load_step(run, cleanup.undoes)
      step.undone = true
      save(step)
    end
    return enter(run, cleanup.address, cleanup.input, run.generation, run.cleaning)
  end
  if run.rewinding then return retries.rewind(run) end
  if run.finalizer and (run.started or run.sender) and not (run.finalized or run.ended) then
    run.finalized, run.cleaning, run.handling = true, next_sequence(), nil
    return enter(run, run.finalizer, NO_ARGUMENTS, run.generation, run.cleaning)
  end
  if not run.ended then close_run(run) end
  -- A failed run closes at once, but keeps its lock until its last step or child has stopped.
  local holder = run.semaphores and not busy and load_step(run, 'start')
  if holder then release_semaphores(holder) end
end

function stop_run(run, ending, reason)
  if run.ending then return end
  local outdated = ending == 'succeeded' and outdated_state(run)
  if outdated then ending, run.error, run.output = 'failed', state_conflict(outdated), nil end
  run.ending, run.reason, run.clearing_waits = ending, reason, true
  if run.delivery_tag then -- see tasks.lua
    run.cleanups = nil
    if not run.reported then push_cleanup(run, { address = '1', input = 'null' }) end
  end
  if ending == 'cancelled' and run.running and not run.graceful then call('SADD', CANCELLING, run.id) end
  advance_ending(run)
end
