-- Moving through a graph: enter() gives a node its input, and finish() passes its output on.
--
-- Retrying a run begins a new generation, which walks the graph again from the top. Each step records
-- the generation that gave it its input, and the one that made its output. A step's record is reused
-- unless its input comes from a later generation than the one that it had.

local stop_run, advance_ending -- in runs.lua
local starters = {} -- in nodes.lua
local retries = {} -- in retries.lua
local enter, finish, end_item, give_up, skip
local START_AT_ONCE = 32 -- a group this small starts at once; larger ones start as workers ask for work
local NO_ARGUMENTS = '([[],{}]'

local function enter_inside(owner, address, input)
  enter(owner.run, address, input, owner.input_generation, owner.cleanup)
end

-- Start a node, or in a retry go on from what its old record says.
local function start(step)
  local previous = step.previous_state
  step.deferred, step.previous_state = nil, nil
  if step.frame then
    step.state = step.tail and 'succeeded' or 'running'
    enter_inside(step, step.frame .. '0', NO_ARGUMENTS)
  elseif step.item_outcome then
    step.state = previous
    end_item(step, step.item_outcome, step.output_generation or 0)
  elseif previous == 'succeeded' and not (step.count or step.chosen or step.turn or step.node == START or step.node.milestone) then
    finish(step, step.output, step.output_generation or 0)
  else
    if previous == 'failed' and step.attempt then record_attempt(step, previous, step.error) end
    step.error, step.reason, step.handlers = nil, nil, nil
    if step.message and step.message.dropped then return skip(step, step.message.dropped) end
    starters[step.node.kind](step)
  end
end

-- Return the record for a node that a retry has reached: the old one if it is still valid, or a blank one.
local function reuse_or_reset(run, address, since)
  local old, step = load_step(run, address), { input_generation = run.generation }
  if not old then return cache_step(run, address, step) end
  release_semaphores(old)
  local is_failed_item = old.item_outcome and old.item_outcome ~= '~'
  local redo = run.redo and (run.redo[old.node.name] or run.redo[address] or is_failed_item and run.redo['!'])
  if (old.input_generation or 0) >= (since or 0) and not old.undone and not redo then
    old.previous_state = old.previous_state or old.state
    old.retries, old.tries, old.crashes, old.enqueued = nil, nil, nil, nil
    return old
  end
  for _, field in ipairs({ 'attempt', 'started', 'ended', 'executor', 'lines' }) do
    step[field] = old[field]
  end
  if old.attempt then record_attempt(old, old.state, old.error) end
  return cache_step(run, address, step)
end

-- Keep the messages of steps that have yet to be entered.
local function store_messages(run, messages)
  run.has_messages = true
  for address, message in pairs(messages) do
    message.generation = run.generation
    put(run, 'message:' .. address, message)
  end
end

local function take_message(step, message)
  step.message = message
  if message.arguments then step.input, step.called = message.arguments, true end
end

function enter(run, address, input, since, cleanup)
  work_left = work_left - 1
  local step = run.generation and reuse_or_reset(run, address, since) or cache_step(run, address, {})
  if not step.called then step.input = input end
  -- A message that is older than the step's input was made from another value.
  local message = run.has_messages and not step.message and get_table(run, 'message:' .. address)
  if message and (message.generation or 0) >= (since or 0) then take_message(step, message) end
  step.generation, step.cleanup = run.generation, cleanup
  step.canvas = step.prefix ~= '' and step.graph or nil
  if step.node.undo then run.awaits_steps = true end
  save(step)
  if work_left > 0 then return start(step) end
  step.deferred = true
  make_ready(step)
end

local function page_item(fan_out, index)
  local field = 'page:' .. fan_out.items .. ':' .. math.floor(index / fan_out.page)
  local frames = fan_out.run.frames
  frames[field] = frames[field] or get_table(fan_out.run, field)
  return frames[field][index % fan_out.page + 1]
end

-- Ten failures in a row point to a common cause, such as an outage. If they will fail the each, it starts no more items.
local function has_halted(fan_out)
  return (fan_out.failing or 0) >= 10
end

local function has_room(fan_out)
  if has_halted(fan_out) then return false end
  local limit = fan_out.node.limit
  return fan_out.entered < fan_out.count and not (limit and fan_out.entered - fan_out.done >= limit)
end

-- Start up to `most` more branches of a group, or items of an each. The rest are represented by one entry
-- in a ready queue, which goes to the back each time, so that a huge fan-out holds up no other run.
local function start_branches(fan_out, most)
  local node = fan_out.node
  while most > 0 and work_left > 0 and has_room(fan_out) and is_live(fan_out) do
    local index = fan_out.entered
    fan_out.entered, most = index + 1, most - 1
    if node.kind == 'each' then
      local address = fan_out.prefix .. node.first .. fan_out.indices .. '.' .. index
      enter_inside(fan_out, address, page_item(fan_out, index))
    else
      enter_inside(fan_out, fan_out.prefix .. (node.first + index) .. fan_out.indices, fan_out.input)
    end
  end
  if has_room(fan_out) then enqueue(fan_out) end
  save(fan_out)
end

-- The output of a fan-out is a reference to its parts. The reader puts them together; see values.py.
local function output_of(fan_out)
  local kind = fan_out.node.batch and '+' or '*'
  return fan_out.node.through and fan_out.input or kind .. fan_out.count .. ':' .. fan_out.address
end

local function join(fan_out)
  if fan_out.stopped_by then
    local cause = load_step(fan_out.run, fan_out.stopped_by)
    fan_out.state, fan_out.ended = cause.state, now
    return give_up(fan_out, cause)
  end
  finish(fan_out, output_of(fan_out), fan_out.generation and (fan_out.output_generation or 0))
end

local function start_fan_out(fan_out, count)
  fan_out.state, fan_out.count, fan_out.entered, fan_out.done = 'running', count, 0, 0
  fan_out.started, fan_out.output_generation, fan_out.failed, fan_out.skipped = fan_out.started or now, fan_out.input_generation, nil, nil
  fan_out.stopped_by, fan_out.arriving, fan_out.failing = nil, nil, nil
  if count == 0 then return join(fan_out) end
  start_branches(fan_out, fan_out.node.kind == 'group' and START_AT_ONCE or 0)
end

local function choose(step, branch)
  step.state, step.chosen = 'running', branch
  enter_inside(step, step.prefix .. (step.node.first + branch) .. step.indices, step.input)
end

local function open_frame(run, prefix, frame)
  local earlier = run.generation and get_table(run, 'frame:' .. prefix)
  use_graph(frame.graph, 1)
  if earlier then use_graph(earlier.graph, -1) end
  run.frames[prefix] = frame
  put(run, 'frame:' .. prefix, frame)
  for address, other in pairs(earlier and run.steps or {}) do
    if other.prefix == prefix and other.canvas ~= frame.graph then run.steps[address] = nil end
  end
end

-- Go on with the canvas that a step has returned, in a new frame. If the step is the last of its own frame,
-- the new frame returns straight to that frame's caller. This tail call lets a loop be of any length.
local function expand(step, graph)
  local run, node = step.run, step.node
  local more = node.next or node.up or node.undo or node.handlers or node.cleanup or frame_of(run, step.prefix).call
  step.tail = step.prefix ~= '' and not more or nil
  local back = step.tail and frame_of(run, step.prefix).back or step.address
  step.frame = string.sub(redis.sha1hex(step.address), 1, 16) .. '/'
  open_frame(run, step.frame, { graph = graph, back = back })
  step.input_generation = step.generation
  start(step)
end

-- Return the step whose branch, returned canvas or call holds this one, and which branch or frame that is.
local function owner_of(step)
  local node, run = step.node, step.run
  if not node.up then
    local back = not node.cleanup and frame_of(run, step.prefix).back
    return back and load_step(run, back), step.prefix
  end
  local indices, branch = step.indices, node.branch
  if node.item then indices, branch = string.match(indices, '^(.*)%.(%d+)$') end
  return load_step(run, step.prefix .. node.up .. indices), branch
end

-- Whether a branch has announced its output ahead of its commit; see arrive.lua.
local function has_arrived(owner, branch)
  return get(owner.run, 'arrived:' .. owner.address .. ':' .. branch) == tostring(owner.generation or 0)
end

local function finish_branch(owner, branch, value, generation)
  if owner.node.kind == 'function' then return functions.end_call(owner, branch, { output = value }, generation) end
  if owner.node.kind == 'first' then return races.win(owner, branch, value, generation) end
  if not owner.count then return finish(owner, value, generation) end
  put(owner.run, 'part:' .. owner.address .. ':' .. branch, value)
  if owner.arriving and has_arrived(owner, branch) then add_to(owner, 'arriving', -1) end
  owner.done = owner.done + 1
  if generation and generation > (owner.output_generation or 0) then owner.output_generation = generation end
  if owner.stopped_by and owner.node.kind == 'each' and not has_halted(owner) then
    owner.failing = string.find(value, '^!') and (owner.failing or 0) + 1 or nil
  end
  save(owner)
  if owner.done == (has_halted(owner) and owner.entered or owner.count) then
    join(owner)
  elseif has_room(owner) then
    enqueue(owner)
  end
end

local function push_cleanup(run, cleanup)
  add_to(run, 'cleanups', 1)
  put(run, 'cleanup:' .. run.cleanups, cleanup)
end

local function push_handlers(handlers, failed)
  for index = #handlers, 1, -1 do
    push_cleanup(failed.run, { address = handlers[index], input = failed.error, handles = failed.address })
  end
end

-- End what a step is part of: the current undo step or error handler if it is one, or else its run.
local function stop_scope(step, ending, reason)
  local run = step.run
  if not step.cleanup then return stop_run(run, ending, reason) end
  if ending == 'failed' or ending == 'cancelled' then run.unclean = step.address end
  run.cleaning, run.clearing_waits = nil, true
  advance_ending(run)
end

function finish(step, output, generation)
  local run, node = step.run, step.node
  step.state, step.output, step.error = 'succeeded', output, nil
  step.output_generation = generation or run.generation
  step.ended = step.output_generation ~= run.generation and step.ended or now
  save(step)
  if node.undo then
    push_cleanup(run, { address = step.prefix .. node.undo .. step.indices, input = output, undoes = step.address })
  end
  if not is_live(step) then return end
  if node.through then output = step.input end
  if node.next then
    return enter(run, step.prefix .. node.next .. step.indices, output, step.output_generation, step.cleanup)
  end
  local owner, branch = owner_of(step)
  if owner then return finish_branch(owner, branch, output, step.output_generation) end
  if not step.cleanup then run.output = output end
  stop_scope(step, 'succeeded')
end

-- End a branch or an item that has no output. Two of its steps can both fail, and only the first counts.
local function end_branch(owner, branch, item_outcome, generation)
  local mark = 'ended:' .. owner.address .. ':' .. branch
  if get(owner.run, mark) == tostring(owner.generation or 0) then return end
  put(owner.run, mark, tostring(owner.generation or 0))
  local counter = item_outcome == '~' and 'skipped' or 'failed'
  owner[counter] = (owner[counter] or 0) + 1
  if counter == 'failed' and owner.node.keeps_errors and owner.node.kind == 'each' then add_to(owner.run, 'failed_items', 1) end
  finish_branch(owner, branch, item_outcome, generation)
end

-- Let a skip ("~") or a failure ("!" and the error) end only the item that a step belongs to.
-- Return false if no `each` around the step takes it.
function end_item(step, item_outcome, generation)
  local skipped = item_outcome == '~'
  local owner, branch = owner_of(step)
  while owner and not (owner.node.keeps_errors or (skipped and (owner.node.kind == 'each' or owner.node.through))) do
    if owner.node.kind == 'function' then return false end
    if owner.node.kind == 'first' then races.decide(owner, branch) end
    owner, branch = owner_of(owner)
  end
  if not owner then return false end
  step.item_outcome, step.output_generation = item_outcome, generation
  end_branch(owner, branch, item_outcome, generation)
  return true
end

-- Return the addresses of the error handlers of a step and of all that holds it, inside `group` if given.
local function handlers_of(step, group, indices)
  local handlers, seen, holder = {}, {}, step
  while holder and holder ~= group do
    for _, number in ipairs(holder.node.handlers or {}) do
      local address = holder.prefix .. number .. indices
      if not seen[address] then handlers[#handlers + 1], seen[address] = address, true end
    end
    holder = owner_of(holder)
  end
  return handlers
end

-- Nothing can follow `step`, because `cause` has failed, been skipped or expired: it is that step, or one
-- inside it. This ends the run, but in a group that waits for all its members it first ends only a branch,
-- and in a function flow only a call.
function give_up(step, cause)
  local run, failed = step.run, cause.state == 'failed' and not step.cleanup
  local owner, branch = owner_of(step)
  while owner and not owner.node.waits_for_all and owner.node.kind ~= 'function' do owner, branch = owner_of(owner) end
  if not owner then
    if failed then
      push_handlers(handlers_of(step, nil, ''), cause)
      run.error, run.failed = cause.error, cause.address
    end
    return stop_scope(step, cause.state, cause.reason)
  end
  -- Members can share a handler. An index gives each call of it a record of its own.
  local handlers = failed and handlers_of(step, owner, '.' .. (run.failures or 0)) or {}
  if #handlers > 0 then
    step.handlers = handlers
    add_to(run, 'failures', 1)
    put(run, 'failure:' .. run.failures, step.address)
  end
  if owner.node.kind == 'function' then
    local result = cause.state == 'skipped' and { skipped = cause.reason or '' }
      or { error = cause.error or make_error('celery.exceptions', 'TaskRevokedError', cause.reason) }
    return functions.end_call(owner, branch, result, run.generation)
  end
  if not owner.stopped_by or (cause.state == 'failed' and load_step(run, owner.stopped_by).state ~= 'failed') then
    owner.stopped_by = cause.address
    save(owner)
  end
  end_branch(owner, branch, cause.state == 'failed' and '!' .. cause.error or '~', run.generation)
end

local function fail(step, error, final)
  local function is_called()
    local owner = owner_of(step)
    while owner and owner.node.kind ~= 'function' do owner = owner_of(owner) end
    return owner
  end
  local run = step.run
  step.state, step.error, step.ended = 'failed', error, now
  save(step)
  if is_live(step) and not final and retries.retry_step(step) then return end
  if not is_live(step) or end_item(step, '!' .. error, run.generation) then return call_back('step_failed', step) end
  local rewinds = not step.cleanup and run.rewind and not final and not is_called() and retries.will_rewind(run)
  call_back('step_failed', step)
  if not rewinds then return give_up(step, step) end
  run.error, run.failed = error, step.address
  stop_run(run, 'failed')
end

function skip(step, reason)
  step.state, step.reason, step.ended = 'skipped', reason, now
  save(step)
  if not is_live(step) or end_item(step, '~', step.generation) then return end
  give_up(step, step)
end

local function abandon(step, reason)
  step.state, step.reason, step.ended = 'cancelled', reason, now
  release_semaphores(step)
  save(step)
end
