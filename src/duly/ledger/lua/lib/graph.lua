-- Moving through a graph: enter() gives a node its input, and finish() passes its output on.
--
-- A retry is a new generation, which walks the graph again from the top. A step's `era` is the
-- generation that gave it its input, and `made` the one that gave it its output. Its record is
-- reused unless something upstream was made after its era.

local stop, review -- in runs.lua
local starters = {} -- in nodes.lua
local jobs = {} -- in jobs.lua
local enter, finish, end_item
local EAGER = 32 -- a group this small starts at once; larger ones start as workers ask for work
local NO_ARGUMENTS = '([[],{}]'

local function enter_inside(owner, address, input)
  enter(owner.run, address, input, owner.era, owner.cleanup)
end

local function start(step)
  local was = step.was
  step.deferred, step.was = nil, nil
  if step.frame then
    step.state = step.tail and 'succeeded' or 'running'
    enter_inside(step, step.frame .. '0', NO_ARGUMENTS)
  elseif step.verdict then
    step.state = was
    end_item(step, step.verdict, step.made or 0)
  elseif was == 'succeeded' and not (step.count or step.place or step.node == START or step.node.milestone) then
    finish(step, step.output, step.made or 0)
  else
    if was == 'failed' and step.attempt then file_attempt(step, was, step.error) end
    step.error, step.reason = nil, nil
    starters[step.node.kind](step)
  end
end

-- The record for a node that a retry reaches: the old one to go on from, or a clean one.
local function recall(run, address, since)
  local old, step = load_step(run, address), { era = run.generation }
  if not old then return attach(run, address, step) end
  free_gates(old)
  local redo = run.redo and (run.redo[old.node.name] or run.redo[address])
  if (old.era or 0) >= (since or 0) and not old.undone and not redo then
    old.was = old.was or old.state
    old.retries, old.tries, old.crashes, old.listed = nil, nil, nil, nil
    return old
  end
  for _, field in ipairs({ 'attempt', 'started', 'ended', 'executor', 'lines' }) do
    step[field] = old[field]
  end
  if old.attempt then file_attempt(old, old.state, old.error) end
  return attach(run, address, step)
end

function enter(run, address, input, since, cleanup)
  budget = budget - 1
  local step = run.generation and recall(run, address, since) or attach(run, address, {})
  if not step.called then step.input = input end
  step.generation, step.cleanup = run.generation, cleanup
  step.canvas = step.prefix ~= '' and step.graph or nil
  if step.node.undo then run.careful = true end
  save(step)
  if budget > 0 then return start(step) end
  step.deferred = true
  ready(step)
end

local function page_item(fan, index)
  local field = 'page:' .. fan.items .. ':' .. math.floor(index / fan.page)
  local frames = fan.run.frames
  frames[field] = frames[field] or get_table(fan.run, field)
  return frames[field][index % fan.page + 1]
end

local function has_room(fan)
  local limit = fan.node.limit
  return fan.entered < fan.count and not (limit and fan.entered - fan.done >= limit)
end

-- Start up to `most` more branches of a group or an each. The rest wait behind one lane entry,
-- which goes to the back every time: that is why a huge fan-out holds no other run up.
local function widen(fan, most)
  local node = fan.node
  while most > 0 and budget > 0 and has_room(fan) and live(fan) do
    local index = fan.entered
    fan.entered, most = index + 1, most - 1
    if node.kind == 'each' then
      local address = fan.prefix .. node.first .. fan.indices .. '.' .. index
      enter_inside(fan, address, page_item(fan, index))
    else
      enter_inside(fan, fan.prefix .. (node.first + index) .. fan.indices, fan.input)
    end
  end
  if has_room(fan) then list(fan) end
  save(fan)
end

-- The output of a fan is a reference to its parts, which whoever needs it puts together.
local function join(fan)
  local kind = fan.node.batch and '+' or '*'
  local output = fan.node.through and fan.input or kind .. fan.count .. ':' .. fan.address
  finish(fan, output, fan.generation and (fan.made or 0))
end

local function open_fan(fan, count)
  fan.state, fan.count, fan.entered, fan.done = 'running', count, 0, 0
  fan.started, fan.made, fan.failed, fan.skipped = fan.started or now, fan.era, nil, nil
  if count == 0 then return join(fan) end
  widen(fan, fan.node.kind == 'group' and EAGER or 0)
end

local function choose(step, place)
  step.state, step.place = 'running', place
  enter_inside(step, step.prefix .. (step.node.first + place) .. step.indices, step.input)
end

-- Go on with the canvas that a step returned. One that ends its own frame hands its caller on,
-- so a loop of any length never has to be unwound.
local function expand(step, graph)
  local run, node = step.run, step.node
  local more = node.next or node.up or node.undo or node.handlers or node.cleanup
  step.tail = step.prefix ~= '' and not more or nil
  local back = step.tail and frame_of(run, step.prefix).back or step.address
  step.frame = string.sub(redis.sha1hex(step.address), 1, 16) .. '/'
  local earlier = run.generation and get_table(run, 'frame:' .. step.frame)
  use_graph(graph, 1)
  if earlier then use_graph(earlier.graph, -1) end
  run.frames[step.frame] = { graph = graph, back = back }
  put(run, 'frame:' .. step.frame, run.frames[step.frame])
  for address, other in pairs(run.generation and run.steps or {}) do
    if other.prefix == step.frame and other.canvas ~= graph then run.steps[address] = nil end
  end
  step.era = step.generation
  start(step)
end

-- The node whose branch or returned canvas holds this one, and which branch that is.
local function owner_of(step)
  local node, run = step.node, step.run
  if not node.up then
    local back = not node.cleanup and frame_of(run, step.prefix).back
    return back and load_step(run, back)
  end
  local indices, place = step.indices, node.place
  if node.item then indices, place = string.match(indices, '^(.*)%.(%d+)$') end
  return load_step(run, step.prefix .. node.up .. indices), place
end

local function hand_up(owner, place, value, made)
  if not owner.count then return finish(owner, value, made) end
  put(owner.run, 'part:' .. owner.address .. ':' .. place, value)
  owner.done = owner.done + 1
  if made and made > (owner.made or 0) then owner.made = made end
  save(owner)
  if owner.done == owner.count then
    join(owner)
  elseif has_room(owner) then
    list(owner)
  end
end

local function push_cleanup(run, address, input, undoes)
  tally(run, 'cleanups', 1)
  put(run, 'cleanup:' .. run.cleanups, { address = address, input = input, undoes = undoes })
end

-- End what a step is part of: the current cleanup if it is one, and otherwise its run.
local function halt(step, ending, reason)
  local run = step.run
  if not step.cleanup then return stop(run, ending, reason) end
  if ending == 'failed' or ending == 'cancelled' then run.unclean = step.address end
  run.cleaning, run.unswept = nil, true
  review(run)
end

function finish(step, output, made)
  local run, node = step.run, step.node
  step.state, step.output, step.error = 'succeeded', output, nil
  step.made = made or run.generation
  step.ended = step.made ~= run.generation and step.ended or now
  save(step)
  if node.undo then
    push_cleanup(run, step.prefix .. node.undo .. step.indices, output, step.address)
  end
  if not live(step) then return end
  if node.through then output = step.input end
  if node.next then
    return enter(run, step.prefix .. node.next .. step.indices, output, step.made, step.cleanup)
  end
  local owner, place = owner_of(step)
  if owner then return hand_up(owner, place, output, step.made) end
  if not step.cleanup then run.output = output end
  halt(step, 'succeeded')
end

-- Let a skip ("~") or a failure ("!" and the error) end only the item that a step belongs to.
-- Return false if no `each` around the step takes it.
function end_item(step, verdict, made)
  local skipped = verdict == '~'
  local owner, place = owner_of(step)
  while owner and not (owner.node.keeps_errors or (skipped and owner.node.kind == 'each')) do
    owner, place = owner_of(owner)
  end
  if not owner then return false end
  step.verdict, step.made = verdict, made
  -- Two branches of one item can both fail; the first one speaks for it.
  local mark = 'ended:' .. owner.address .. ':' .. place
  if get(owner.run, mark) ~= tostring(owner.generation or 0) then
    put(owner.run, mark, tostring(owner.generation or 0))
    local counter = skipped and 'skipped' or 'failed'
    owner[counter] = (owner[counter] or 0) + 1
    hand_up(owner, place, verdict, made)
  end
  return true
end

local function fail(step, error, final)
  local run = step.run
  step.state, step.error, step.ended = 'failed', error, now
  save(step)
  if live(step) and not final and jobs.tries_again(step) then return end
  if not live(step) or end_item(step, '!' .. error, run.generation) then return watch.failure(step) end
  local rewinds = not step.cleanup and run.rewind and not final and jobs.will_rewind(run)
  watch.failure(step)
  if step.cleanup then return halt(step, 'failed') end
  -- Error handlers are for a failure that ends the run.
  local handlers, seen, holder = {}, {}, not rewinds and step
  while holder do
    for _, number in ipairs(holder.node.handlers or {}) do
      local address = holder.prefix .. number
      if not seen[address] then handlers[#handlers + 1], seen[address] = address, true end
    end
    holder = owner_of(holder)
  end
  for index = #handlers, 1, -1 do push_cleanup(run, handlers[index], error) end
  run.error, run.failed = error, step.address
  stop(run, 'failed')
end

local function skip(step, reason)
  step.state, step.reason, step.ended = 'skipped', reason, now
  save(step)
  if not live(step) or end_item(step, '~', step.generation) then return end
  halt(step, 'skipped', reason)
end

local function abandon(step, reason)
  step.state, step.reason, step.ended = 'cancelled', reason, now
  free_gates(step)
  save(step)
end
