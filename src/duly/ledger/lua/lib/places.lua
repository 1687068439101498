-- Where a step goes in a ready queue or a wait list, so that the flows and jobs in it are served round-robin.
-- In a flow that has `fair`, each tenant counts as a flow of its own.
--
-- exports: PRIORITY, priorities, places

local PRIORITY = 1e14 -- a score is priority * PRIORITY + place
-- See records.py. An urgent job's steps or items beyond `most_urgent` are a backlog, and have the usual priority.
local priorities = { usual = 5, starved = -1, urgent = -2, most_urgent = 100 }
local places = {}

local ROUND = 100 -- the places between two steps of one flow or job, which leave room for those of the others

local function first_score(key, ...)
  return tonumber(call('ZRANGE', key, ...)[2])
end

-- What is known of a ready queue or a wait list. By priority, `front` has the score at which the current round
-- begins. By priority and name, `last` has the place of the latest step of each flow or job.
function places.read(name, key)
  local queue = { name = name, key = key, hash = 'duly:places:' .. name, front = {}, last = {} }
  queue.head = first_score(key, 0, 0, 'WITHSCORES')
  return queue
end

-- A queue that is never empty would remember every tenant. So each newcomer looks at a few others, and drops
-- those whose last step is a round behind: their next would join the current round anyway.
local function forget_some(queue)
  local others = call('HRANDFIELD', queue.hash, 3, 'WITHVALUES')
  for index = 1, #others, 2 do
    local priority = tonumber(string.match(others[index], '^%S+'))
    local front = queue.front[priority]
    if front and priority * PRIORITY + others[index + 1] + ROUND <= front then call('HDEL', queue.hash, others[index]) end
  end
end

function places.write(queue)
  for owner, place in pairs(queue.last) do
    if call('HSET', queue.hash, owner, place) == 1 and queue.has_tenants then forget_some(queue) end
  end
end

local function front_of(queue, priority)
  local base, front = priority * PRIORITY, queue.front[priority]
  if front or not queue.head then return front end
  if queue.head > base and queue.head < base + PRIORITY then return queue.head end
  return first_score(queue.key, base + 1, base + PRIORITY - 1, 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')
end

-- A step goes one round behind the last of its own flow or job. If none of those is waiting, it joins the
-- current round. So does a step that `has_permits`, which others wait for.
function places.score(queue, step, priority, has_permits)
  local base = priority * PRIORITY
  if step.sequence == 0 then return base end
  local front, owner = front_of(queue, priority), priority .. ' ' .. step.run.name
  if step.run.fair then owner, queue.has_tenants = owner .. ' ' .. step.run.fair, true end
  if not front then -- it begins a round, past the places that are left over from earlier ones
    local place = ROUND
    for _, old in ipairs(queue.head and call('HVALS', queue.hash) or {}) do place = math.max(place, tonumber(old)) end
    queue.front[priority] = base + place
    return base + place
  end
  queue.front[priority] = front
  local score = base + (queue.last[owner] or call('HGET', queue.hash, owner) or 0) + ROUND
  if has_permits or score <= front then
    score = 1 + (first_score(queue.key, front + ROUND - 1, front, 'BYSCORE', 'REV', 'LIMIT', 0, 1, 'WITHSCORES') or front)
  elseif priority == priorities.urgent and score > front + priorities.most_urgent * ROUND then
    return places.score(queue, step, priorities.usual)
  end
  if not has_permits then queue.last[owner] = score - base end
  return score
end
