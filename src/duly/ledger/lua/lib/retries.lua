-- A run's own retry policy, `run.retry`. It applies once a step has used up the retries in its code.
--
-- Usually only the failed step is tried again. But if the run has a `rewind`, and the failure has left
-- its work half done or its output rejected, the work starts over in a new generation.
--
-- exports: nothing

function retries.must_rewind(run)
  local to = load_step(run, run.rewind.to)
  local function current(address)
    local step = to and load_step(run, address)
    return step and (step.input_generation or 0) >= (to.input_generation or 0) and step
  end
  local last = current(run.rewind.last)
  return run.host_lost or current(run.rewind.first) and not (last and last.state == 'succeeded')
end

local function has_tries(run, tries)
  return run.retry and (tries or 1) < run.retry.tries
end

local function await_try(step, wait, tries)
  local policy = step.run.retry
  step.tries = tries + 1
  -- A run that can rewind has one count of tries, whichever step fails in each.
  if step.run.rewind then step.run.tries = step.tries end
  if not (step.run.running or step.run.enqueued) then step.run.idle_since = step.run.idle_since or now end
  local reason = 'waiting for try ' .. step.tries .. ' of ' .. policy.tries
  park(step, wait, reason, now + policy.delays[math.min(tries, #policy.delays)])
end

-- Return true if the failed step will be tried again.
function retries.retry_step(step)
  local run = step.run
  local tries = run.tries or step.tries or 1
  if not has_tries(run, tries) or not step.node.ready_queue or step.cleanup then return false end
  if step.node.kind == 'function' then return false end -- a replay would fail in the same way
  if run.worked then return false end -- the policy is for the work, which ends at the milestone
  if run.rewind and retries.must_rewind(run) then return false end
  record_attempt(step, 'failed', step.error)
  step.error, step.crashes = nil, nil
  await_try(step, 'timer', tries)
  return true
end

-- The run first winds down as a failing run does, so that no step of this try is still running in the next.
function retries.will_rewind(run)
  if run.worked then return end -- it has released its semaphores, and only `duly retry` takes them again
  if has_tries(run, run.tries) and retries.must_rewind(run) then run.rewinding, run.awaits_steps = true, true end
  return run.rewinding
end

-- Begin a new generation in place of closing. The run keeps its semaphores, as between any two tries.
function retries.rewind(run)
  local step = load_step(run, run.failed)
  for _, field in ipairs(OF_ONE_GENERATION) do run[field] = nil end
  run.generation, run.redo = (run.generation or 0) + 1, { [run.rewind.to] = true }
  step.generation, run.rewinding, run.host_lost = run.generation, nil, nil
  await_try(step, 'rewind', run.tries or 1)
end
