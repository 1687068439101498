-- An executor's one round trip: commit what it has finished, then claim what it should do next.
--
-- request: executor, commits
--          epoch    rises when the executor gives up on a reply; older requests are refused
--          holding  after such a loss, the entries that it knows of; its other claims go back
--          room     how many claims it can take
--          quick    the lanes whose steps it takes many at a time; "all" for an event loop
--          streak   whether the steps that these commits make ready may go before older ones
--          woken    whether it has just taken a wake-up
-- reply:   claims, or gone = true if the executor was given up for dead
--          caught_up  whether nothing else is waiting for it

local executor = request.executor
local epoch = tonumber(call('HGET', 'duly:executor:' .. executor, 'epoch'))
if not epoch then return cjson.encode({ gone = true }) end
if request.epoch < epoch then return cjson.encode({}) end
if request.epoch > epoch then call('HSET', 'duly:executor:' .. executor, 'epoch', request.epoch) end

apply(executor, request.commits)
if request.holding then
  reclaim(executor, give_back, function(step) return request.holding[step.entry] end)
end

local knows, known = 'duly:knows:' .. executor, {}
local room, shared = request.room, request.quick == 'all'
local claims, entries = {}, {}

local function is_quick(lane)
  return shared or request.quick[lane]
end

local function claim(step)
  local run, node = step.run, step.node
  local careful = guarded(step) or node.interrupted
  -- A step that may be slow, or may not run twice, must not wait behind others in one process.
  if not shared and (careful or step.token or not is_quick(lane_of(step))) then room = 1 end
  room = room - 1
  step.state, step.held, step.executor = 'running', true, executor
  step.attempt, step.started, step.ended = (step.attempt or 0) + 1, now, nil
  if run.job and not run.started then journal_run(run, 'started') end
  run.started = run.started or now
  tally(run, 'running', 1)
  if step.token then start_rates(step) end
  entries[#entries + 1] = step.entry
  claims[#claims + 1] = {
    run.id, run.name, run.slot or false, step.graph, step.address, step.attempt, step.input,
    step.called or false, step.retries or 0, step.crashes or 0, step.era or 0,
    step.token or false, run.token or false, careful and true or false, step.cleanup ~= nil,
    step.passed or 0,
  }
end

local function may_join(step, lane)
  return #claims == 0 or shared or lane == OWN_LANE
    or (is_quick(lane) and not (guarded(step) or step.node.interrupted or step.token))
end

-- Claim steps that became ready in this script, from position `first` in `fresh`.
local function claim_fresh(first)
  local index, kept = first, first
  while index <= #fresh do
    local step, lane = fresh[index], lane_of(fresh[index])
    if known[lane] == nil then known[lane] = call('ZSCORE', knows, lane) and true end
    local own = step.deferred or step.count or step.token -- these keep their place in line
    if room > 0 and not own and known[lane] and may_join(step, lane) then
      local done, taken = isolated(step.run.id, take, step, lane)
      if done and taken then claim(step) end
    else
      fresh[kept], kept = step, kept + 1
    end
    index = index + 1
  end
  for rest = #fresh, kept, -1 do fresh[rest] = nil end
end

local function known_lanes()
  return call('ZINTER', 2, LANES, knows, 'WEIGHTS', 1, 0)
end

if request.streak and room > 0 then claim_fresh(1) end
while room > 0 and budget > 0 do
  enqueue()
  local lane = known_lanes()[1]
  if not lane or not (#claims == 0 or lane == OWN_LANE or is_quick(lane)) then break end
  drain(lane, is_quick(lane) and room or 1, function(entry)
    local step = room > 0 and load_entry(entry)
    if step and step.listed and not step.count and not may_join(step, lane) then room = 0 end
    if room <= 0 then return false end
    local first = #fresh + 1
    if take(step, lane, is_quick(lane) and room or lane == OWN_LANE and 100 or 1) then claim(step) end
    claim_fresh(first)
    return true
  end)
end
call_with('SADD', 'duly:held:' .. executor, entries)

enqueue()
local waiting = call('EXISTS', LANES) == 1 and known_lanes() or {}
-- The wake-up that woke this executor may belong to a lane that it did not get to.
if request.woken and room <= 0 then
  for _, lane in ipairs(waiting) do wake_executor(lane) end
end
local cancelling = shared and call('SMEMBERS', CANCELLING) or nil
return conclude({ claims = claims, caught_up = #waiting == 0, cancelling = cancelling })
