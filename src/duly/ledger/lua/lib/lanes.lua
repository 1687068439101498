-- Lanes hold the steps that are ready: one lane for each queue and step name, so a worker looks
-- only at what it knows. A lane's wake-up wakes one idle executor, and says nothing else.

local OWN_LANE = '' -- the ledger's own unfinished work, which any script may take up
local PRIORITY = 1e14 -- a score is priority * PRIORITY + ticket

-- Steps that became ready in this script. A claim may take them before they ever reach a lane.
local fresh
local stirred -- the lanes that this script has changed

local function lane_of(step)
  if step.deferred then return OWN_LANE end
  local lane = step.node[step.count and 'feed' or 'lane']
  if not lane then return OWN_LANE end
  -- Work with no queue only looks inside a value, which any host can do.
  if step.host and not string.find(lane, '^|') then lane = '@' .. step.host .. '/' .. lane end
  return step.alone and 'alone|' .. lane or lane
end

local function list(step)
  if step.listed then return end
  step.listed, step.host = true, step.node.host ~= 'any' and step.run.host or nil
  tally(step.run, 'listed', 1)
  fresh[#fresh + 1] = step
  save(step)
end

local function unlist(step)
  step.listed = nil
  tally(step.run, 'listed', -1)
  save(step)
end

local function ready(step)
  step.state = 'queued'
  step.queued = now
  list(step)
end

local function priority_of(step)
  return step.node.priority or step.run.priority or 5
end

local function wake_executor(lane)
  call('ZADD', 'duly:wakeup:' .. lane, 0, 'ready')
end

-- Move the fresh steps into their lanes, and bring the index of lanes up to date.
local function enqueue()
  local last = #fresh > 0 and call('HINCRBY', META, 'ticket', #fresh)
  for index, step in ipairs(fresh) do
    local lane = lane_of(step)
    local place = step.ticket or last - #fresh + index
    call('ZADD', 'duly:lane:' .. lane, priority_of(step) * PRIORITY + place, step.entry)
    stirred[lane] = true
  end
  for lane in pairs(stirred) do
    local head = call('ZRANGE', 'duly:lane:' .. lane, 0, 0, 'WITHSCORES')
    if head[1] then
      call('ZADD', LANES, head[2], lane)
      wake_executor(lane)
    else
      call('ZREM', LANES, lane)
      call('DEL', 'duly:wakeup:' .. lane)
    end
  end
  fresh, stirred = {}, {}
end
