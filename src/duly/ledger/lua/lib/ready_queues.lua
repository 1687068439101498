-- Ready queues hold the steps that can start. There is one for each pair of a Celery queue and a step
-- name, so that a worker looks only at steps that it has the code for. Idle executors block on each
-- queue's wake-up key, which has a member whenever the queue is not empty.
--
-- Priority decides first. Within a priority, work is served round-robin, so that no backlog starves a small
-- job: among the ready queues, and within each queue among the flows and jobs that have steps in it.

local LEDGER_QUEUE = '' -- the ledger's own unfinished work, which any script may take up

-- Steps that became ready in this script. exchange.lua may claim them before they reach a queue.
local newly_ready
local touched_queues -- the ready queues that this script has taken from

local function ready_queue_of(step)
  if step.deferred then return LEDGER_QUEUE end
  local ready_queue = step.message and step.message.ready_queue or step.node[step.count and 'branch_queue' or 'ready_queue']
  if not ready_queue then return LEDGER_QUEUE end
  -- A node with no Celery queue only looks inside a value, which any host can do.
  if step.host and not string.find(ready_queue, '^|') then ready_queue = '@' .. step.host .. '/' .. ready_queue end
  return step.alone and 'alone|' .. ready_queue or ready_queue
end

local function enqueue(step)
  if step.enqueued then return end
  step.enqueued, step.host = true, step.node.host ~= 'any' and step.run.host or nil
  add_to(step.run, 'enqueued', 1)
  newly_ready[#newly_ready + 1] = step
  save(step)
end

local function dequeue(step)
  step.enqueued = nil
  add_to(step.run, 'enqueued', -1)
  save(step)
end

local function make_ready(step)
  step.state = 'queued'
  step.queued = now
  enqueue(step)
end

local function priority_of(step)
  if step.message and step.message.priority then return step.message.priority end
  local of_run = step.run.priority or priorities.usual
  if of_run <= priorities.urgent and (step.entered or 0) < priorities.most_urgent then return of_run end
  return step.node.priority or of_run <= priorities.urgent and priorities.usual or of_run
end

local function wake_executor(ready_queue)
  call('ZADD', 'duly:wakeup:' .. ready_queue, 0, 'ready')
end

-- Return the ready queues in the set `serves` that have a step of this priority, or of a more urgent one.
local function urgent_queues(serves, priority)
  local found = {}
  for _, name in ipairs(call('ZRANGE', READY_QUEUES, '-inf', (priority + 1) * PRIORITY - 1, 'BYSCORE')) do
    if call('ZSCORE', serves, name) then found[#found + 1] = name end
  end
  return found
end

-- Write the newly ready steps to their queues, and update the index of queues and the wake-ups.
local function flush_ready_queues()
  if #newly_ready == 0 and not next(touched_queues) then return end
  local by_name, in_order = {}, {}
  local function queue_named(name)
    if not by_name[name] then
      by_name[name] = places.read(name, 'duly:ready:' .. name)
      in_order[#in_order + 1] = by_name[name]
      if touched_queues[name] and not by_name[name].head then call('DEL', by_name[name].hash) end
    end
    return by_name[name]
  end

  -- A queue goes to the back of the index when it has been served, unless an interrupted step is at its head.
  local function write_queue(queue)
    if not queue.head then
      call('ZREM', READY_QUEUES, queue.name)
      return call('DEL', 'duly:wakeup:' .. queue.name)
    end
    if queue.has_new_head or touched_queues[queue.name] then
      local base = math.floor(queue.head / PRIORITY) * PRIORITY
      call('ZADD', READY_QUEUES, queue.head == base and base or base + next_sequence(), queue.name)
    end
    places.write(queue)
    wake_executor(queue.name)
  end

  for _, step in ipairs(newly_ready) do
    local queue = queue_named(ready_queue_of(step))
    local score = places.score(queue, step, priority_of(step), step.sequence)
    call('ZADD', queue.key, score, step.entry)
    if score < (queue.head or math.huge) then queue.head, queue.has_new_head = score, true end
  end
  for name in pairs(touched_queues) do queue_named(name) end
  for _, queue in ipairs(in_order) do write_queue(queue) end
  newly_ready, touched_queues = {}, {}
end
