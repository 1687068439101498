-- An executor's one round trip: commit the steps that it has finished, then claim its next ones.
--
-- request: executor, commits
--          capacity      how many claims it can take
--          batchable     the ready queues whose steps are quick enough to claim many at once; "all" for
--                        an event loop
--          continues     whether steps that these commits make ready may go ahead of older ones
--          priority      for a spare executor: it takes only steps of this priority, or a more urgent one
--          woken         whether it has just consumed a wake-up
--          epoch         raised by the executor when a reply is lost, which voids its older requests
--          known_claims  sent after such a loss; its other claims never reached it, and are undone
-- reply:   ExchangeReply

local executor = request.executor
local epoch = tonumber(call('HGET', 'duly:executor:' .. executor, 'epoch'))
if not epoch then return cjson.encode({ gone = true }) end
if request.epoch < epoch then return cjson.encode({}) end
if request.epoch > epoch then call('HSET', 'duly:executor:' .. executor, 'epoch', request.epoch) end

apply(executor, request.commits)
if request.known_claims then
  reclaim(executor, unclaim, function(step) return request.known_claims[step.entry] end)
end

local serves, served = 'duly:serves:' .. executor, {}
local capacity, is_event_loop = request.capacity, request.batchable == 'all'
local claims, entries, is_batch = {}, {}, true -- until a step is claimed that must be alone

local function is_batchable(ready_queue)
  return is_event_loop or request.batchable[ready_queue]
end

local function claim(step)
  local run, node = step.run, step.node
  local exclusive = is_exclusive(step) or node.interrupted
  -- A step that may be slow, or may not run twice, must not wait behind others in one process.
  if not is_event_loop and (exclusive or step.token or not is_batchable(ready_queue_of(step))) then
    capacity, is_batch = 1, false
  end
  capacity = capacity - 1
  step.state, step.claimed, step.executor = 'running', true, executor
  if not step.resumes then step.attempt, step.started = (step.attempt or 0) + 1, now end
  step.ended, step.resumes = nil, nil
  if run.job and not run.started then
    journal_run(run, 'started')
    call_back('run_started', run)
  end
  run.started = run.started or now
  if run.idle_since then run.idle, run.idle_since = (run.idle or 0) + now - run.idle_since, nil end
  add_to(run, 'running', 1)
  if step.token then start_rates(step) end
  entries[#entries + 1] = step.entry
  local input = run.delivery_tag and '(' .. get(run, 'task') or step.turn and 'null' or step.input
  local frame = step.canvas and not node.next and not node.up and frame_of(run, step.prefix)
  claims[#claims + 1] = {
    run = run.id, name = run.name, graph = step.graph, address = step.address, attempt = step.attempt,
    input = input, slot = run.slot, called = step.called, retries = step.retries,
    crashes = step.crashes, input_generation = step.input_generation, token = step.token,
    run_token = run.token, exclusive = exclusive and true or nil, cleanup = step.cleanup and true,
    permits = step.permits, message = step.message and step.message.fields, headers = run.headers,
    function_state = node.kind == 'function' and functions.progress(step) or nil,
    called_by = frame and frame.turn and not exclusive and { frame.turn, now } or nil,
  }
end

local function may_batch(step, ready_queue)
  return #claims == 0 or is_event_loop or ready_queue == LEDGER_QUEUE
    or (is_batchable(ready_queue) and not (is_exclusive(step) or step.node.interrupted or step.token))
end

-- The quick steps of a function flow's first calls stay with the executor where it waits, even past the end
-- of a streak or a batch. Any other would have to replay it. So few calls keep no other work waiting.
local function stays(step, ready_queue)
  local number = step.canvas and frame_of(step.run, step.prefix).call
  return number and number < 16 and not is_event_loop and request.batchable[ready_queue]
end

-- Claim steps that became ready in this script, from position `first` in `newly_ready`.
local function claim_newly_ready(first, takes_any)
  local index, kept = first, first
  while index <= #newly_ready do
    local step, ready_queue = newly_ready[index], ready_queue_of(newly_ready[index])
    if served[ready_queue] == nil then served[ready_queue] = call('ZSCORE', serves, ready_queue) and true end
    local own = step.deferred or step.count or step.token -- these always go through their queue
    local is_wanted = takes_any and capacity > 0 or #claims < 100 and is_batch and stays(step, ready_queue)
    if is_wanted and not own and served[ready_queue] and may_batch(step, ready_queue) then
      local done, taken = isolated(step.run.id, take_ready, step, ready_queue)
      if done and taken then claim(step) end
    else
      newly_ready[kept], kept = step, kept + 1
    end
    index = index + 1
  end
  for rest = #newly_ready, kept, -1 do newly_ready[rest] = nil end
end

local function served_queues()
  if request.priority then return urgent_queues(serves, request.priority) end
  return call('ZINTER', 2, READY_QUEUES, serves, 'WEIGHTS', 1, 0)
end

if capacity > 0 then claim_newly_ready(1, request.continues) end
while capacity > 0 and work_left > 0 do
  flush_ready_queues()
  local ready_queue = served_queues()[1]
  if not ready_queue or not (#claims == 0 or ready_queue == LEDGER_QUEUE or is_batchable(ready_queue)) then break end
  drain(ready_queue, is_batchable(ready_queue) and capacity or 1, function(entry)
    local step = capacity > 0 and load_entry(entry)
    if step and step.enqueued and not step.count and not may_batch(step, ready_queue) then capacity = 0 end
    if capacity <= 0 then return false end
    local first = #newly_ready + 1
    if take_ready(step, ready_queue, is_batchable(ready_queue) and capacity or ready_queue == LEDGER_QUEUE and 100 or 1) then claim(step) end
    claim_newly_ready(first, true)
    return true
  end)
end
call_with('SADD', 'duly:claims:' .. executor, entries)

flush_ready_queues()
local waiting = call('EXISTS', READY_QUEUES) == 1 and served_queues() or {}
-- The wake-up that this executor consumed may be for a queue that it had no room for. Put it back.
if request.woken and capacity <= 0 then
  for _, ready_queue in ipairs(waiting) do wake_executor(ready_queue) end
end
local cancelling = is_event_loop and call('SMEMBERS', CANCELLING) or nil
return write_and_reply({ claims = claims, caught_up = #waiting == 0, cancelling = cancelling })
