-- How each kind of node starts, once it has its input.

-- What only a worker can do: run code, or look inside a value.
local function start_work(step)
  local due = step.node.at or step.node.delay and now + step.node.delay
  if due and due > now then park(step, 'timer', 'waiting for its start time', due) else ready(step) end
end

starters.step, starters.child, starters.wait = start_work, start_work, start_work

function starters.group(step)
  open_fan(step, step.node.count)
end

function starters.each(step)
  if step.count then open_fan(step, step.count) else start_work(step) end
end

function starters.branch(step)
  if step.place then choose(step, step.place) else start_work(step) end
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

-- A run with a start time or gates of its own waits for them as a step named "start".
function starters.start(step)
  local run = step.run
  if run.due and run.due > now then
    return park(step, 'timer', 'waiting for its start time', run.due)
  end
  step.gates = run.gates
  if step.gates and jobs.overlaps(run, next_gate(step)) then return end
  if not step.gates or admit(step) then admitted(step) end
end

function admitted(step)
  if step.node ~= START then
    mark_granted(step, true)
    return ready(step)
  end
  if step.gates then start_rates(step) end
  step.run.token = step.token or step.run.token
  finish(step, step.input, step.generation and (step.run.era or 0))
end
