-- How each kind of node starts, once it has its input.
--
-- exports: nothing

-- These need a worker, to run code or to look inside a value.
local function start_work(step)
  local timing = step.message or step.node
  local due = timing.at or timing.delay and now + timing.delay
  if due and due > now then park(step, 'timer', 'waiting for its start time', due) else make_ready(step) end
end

starters.step, starters.child, starters.wait = start_work, start_work, start_work

function starters.group(step)
  start_fan_out(step, step.node.count)
end

function starters.each(step)
  if step.count then start_fan_out(step, step.count) else start_work(step) end
end

function starters.branch(step)
  if step.chosen then choose(step, step.chosen) else start_work(step) end
end

function starters.sleep(step)
  step.started = now
  park(step, 'sleep', 'sleeping', step.node.at or now + step.node.delay)
end

function starters.approval(step)
  step.started = now
  park(step, 'person', step.node.question, step.node.timeout and now + step.node.timeout)
  step.asks = 'approval'
end

-- Apply a job's overlap rule if its last run has not ended. Return true if that skips this run.
local function overlaps(run, semaphore)
  if (semaphore.overlap ~= 'skip' and semaphore.overlap ~= 'replace') or is_free(semaphore, run) then return false end
  if semaphore.overlap == 'skip' then
    local holder = call('ZRANGE', 'duly:semaphore:' .. semaphore.name, 0, 0)[1] or ''
    stop_run(run, 'skipped', 'overlap: run ' .. string.sub(holder, #'start ' + 1) .. ' had not ended')
    return true
  end
  for _, key in ipairs({ 'duly:waitlist:', 'duly:semaphore:' }) do
    for _, entry in ipairs(call('ZRANGE', key .. semaphore.name, 0, 99)) do
      stop_run(load_entry(entry).run, 'cancelled', 'overlap: replaced by run ' .. run.id)
    end
  end
  return false
end

-- A run with a start time or semaphores of its own waits for them as a step named "start".
function starters.start(step)
  local run = step.run
  if run.due and run.due > now then
    return park(step, 'timer', 'waiting for its start time', run.due)
  end
  step.semaphores = run.semaphores
  if step.semaphores and overlaps(run, next_semaphore(step)) then return end
  if not step.semaphores or acquire(step) then on_acquired(step) end
end

function on_acquired(step)
  if step.node ~= START then
    mark_granted(step, true)
    return make_ready(step)
  end
  if step.semaphores then start_rates(step) end
  step.run.token = step.token or step.run.token
  finish(step, step.input, step.generation and (step.run.input_generation or 0))
end
