-- A claim is one executor's right to run one attempt of a step. The attempt number is a fence: a report
-- that names an earlier attempt, or another executor, is ignored.

local function holds_claim(step, executor, attempt)
  return step and step.claimed and step.executor == executor and step.attempt == attempt
end

-- Whether two copies of the step running at once would do harm. Such a step gets the longer lease.
local function is_exclusive(step)
  return step.exclusive or step.node.exclusive or step.run.exclusive
end

local function release_claim(step)
  if step.stopping then call('SREM', CANCELLING, step.entry) end
  step.stopping = nil
  step.claimed, step.exclusive, step.progress, step.sequence = nil, nil, nil, nil
  add_to(step.run, 'running', -1)
  save(step)
  release_semaphores(step)
end

local function is_revoked(task_id)
  return call('EXISTS', 'duly:revoked:' .. task_id) == 1
end

-- A revoke lets a durable app's running task go on, but not start again. Return true if this has ended it.
local function end_if_revoked(step)
  local run = step.run
  if not run.delivery_tag or run.ending or not is_live(step) then return end
  if not (is_revoked(run.id) or is_revoked(string.match(run.id, '^(.*)~%x+$') or run.id)) then return end
  abandon(step, 'revoked')
  stop_run(run, 'cancelled', 'revoked')
  return true
end

local function requeue(step)
  if is_live(step) then make_ready(step) else abandon(step) end
end

-- Undo a claim whose step was never started. It does not count as an attempt.
local function forget_attempt(step)
  step.attempt, step.started, step.executor = step.attempt > 1 and step.attempt - 1 or nil, nil, nil
end

local function unclaim(step)
  forget_attempt(step)
  if not end_if_revoked(step) then requeue(step) end
end

-- The step's process is gone. If it is `charged`, that counts towards its max_crashes.
local function interrupt(step, cause, charged)
  local node = step.node
  local function lost(message)
    return make_error('celery.exceptions', 'WorkerLostError', node.name .. ' was interrupted' .. message)
  end
  if charged then step.crashes = (step.crashes or 0) + 1 end
  if is_live(step) and node.interrupted == 'fail' then
    return fail(step, lost(': ' .. cause .. '. It may have acted, so it was not started again.'))
  elseif is_live(step) and (step.crashes or 0) >= node.max_crashes then
    return fail(step, lost(' ' .. step.crashes .. ' times, which is its max_crashes. Last: ' .. cause))
  end
  record_attempt(step, 'interrupted', lost(': ' .. cause))
  if end_if_revoked(step) then return end
  if is_live(step) and node.interrupted == 'ask' then
    step.asks = 'rerun'
    return park(step, 'person', node.name .. ' was interrupted and may have acted: ' .. cause)
  end
  if is_live(step) then step.sequence = 0 end -- to the front: it has queued once already
  requeue(step)
end

-- Take back all of an executor's claims, calling `settle` on each step, except those for which `spare`
-- is true. Return whether any were spared.
local function reclaim(executor, settle, spare)
  local held, spared = 'duly:claims:' .. executor, false
  for _, entry in ipairs(call('SMEMBERS', held)) do
    local done, kept = isolated(run_in(entry), function()
      local step = load_entry(entry)
      if not step or not holds_claim(step, executor, step.attempt) then return false end
      if spare and spare(step) then return true end
      release_claim(step)
      settle(step)
      advance_ending(step.run)
    end)
    if done and kept then spared = true else call('SREM', held, entry) end
  end
  return spared
end

local function deregister(executor)
  call('ZREM', LEASES, executor)
  call('DEL', 'duly:executor:' .. executor, 'duly:serves:' .. executor)
end

-- If a flow has gained a limit while this run of it was queued, start the run again so that it acquires
-- that too, and return true.
local function meets_new_limit(step)
  local run = step.run
  local current = not run.started and limits_of(run.job and run.job.flow or run.name)
  if not (current and current.flow and (current.concurrency or current.rate)) or run.parked or run.granted then return end
  local semaphores, has, new = run.semaphores or {}, {}, {}
  for _, semaphore in ipairs(semaphores) do has[semaphore.kind] = true end
  for _, kind in ipairs({ 'concurrency', 'rate' }) do
    -- A name with a placeholder would need the run's input, which scripts never decode.
    if current[kind] and not has[kind] and not string.find(current[kind].name, '{') then new[#new + 1] = current[kind] end
  end
  if #new == 0 then return end
  release_semaphores(step)
  if run.semaphores then release_semaphores(load_step(run, 'start')) end
  for _, semaphore in ipairs(new) do semaphores[#semaphores + 1] = semaphore end
  for _, semaphore in ipairs(semaphores) do semaphore.overlap = nil end
  run.semaphores, run.generation, run.enqueued = semaphores, (run.generation or 0) + 1, nil
  start_run(run)
  return true
end

-- Take a step off its ready queue. Return it if an executor should run it now. Otherwise deal with it
-- here: drop it, park it, or do the ledger's own work on it.
local function take_ready(step, ready_queue, capacity)
  work_left = work_left - 1
  -- A retry can leave an entry behind in a ready queue that its step no longer belongs to.
  if not step or not step.enqueued or ready_queue_of(step) ~= ready_queue then return end
  if step.generation ~= step.run.generation then
    step.enqueued = nil
    return abandon(step)
  end
  dequeue(step)
  mark_granted(step, nil)
  local node, run, message = step.node, step.run, step.message
  local expires = not run.started and run.expires or not step.attempt
    and (message and message.expires or node.expires or node.expires_in and step.queued and step.queued + node.expires_in)
  if step.failing and has_halted(step) then
    return
  elseif not is_live(step) then
    abandon(step)
  elseif run.restored and held_since_restore() then
    park(step, 'timer', 'held since a restore, until that is approved in the inbox', now + 5000)
  elseif step.deferred then
    start(step)
  elseif step.count then
    start_branches(step, capacity)
  elseif expires and expires < now then
    abandon(step, node.name .. ' expired before it could start')
    if expires == run.expires then stop_scope(step, 'cancelled', step.reason) else give_up(step, step) end
  elseif not meets_new_limit(step) and (not semaphores_of(step) or acquire(step)) then
    return step
  end
end

-- Offer a ready queue's oldest entries to `accept`, until it declines one.
local function drain(ready_queue, most, accept)
  local key, used = 'duly:ready:' .. ready_queue, 0
  for _, entry in ipairs(call('ZRANGE', key, 0, most - 1)) do
    if work_left <= 0 then break end
    -- Left at the head of its ready queue, a damaged entry would fail every executor's every request.
    local read, accepted = pcall(accept, entry)
    if not read then
      fail_damaged_run(run_in(entry), 'its step at ' .. string.match(entry, '^%S*') .. ' is damaged: ' .. message_of(accepted))
    elseif not accepted then
      break
    end
    used = used + 1
  end
  if used > 0 then call('ZREMRANGEBYRANK', key, 0, used - 1) end
  touched_queues[ready_queue] = true
end

-- The end of every script that changes a run: write the ready queues, then the records.
local function write_and_reply(reply)
  flush_ready_queues()
  local given_up = {}
  for _, run in ipairs(changed) do
    local written, why = pcall(write, run)
    if not written then -- reload its stored record and fail that, which adds it to `changed` again
      runs[run.id] = nil
      if given_up[run.id] or not load_run(run.id) then error(why) end
      given_up[run.id] = true
      fail_damaged_run(run.id, message_of(why))
    end
  end
  if now > backlog.due then backlog.without_workers() end
  reply.timer = earliest_timer and earliest_timer - now
  return cjson.encode(reply)
end
