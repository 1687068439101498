-- Shows each Celery queue's backlog in the length of its Redis list, which autoscalers and Flower read.
--
-- The list gets a placeholder for each ready step: a valid message, for a task of Celery's that does nothing.
-- duly's workers leave those alone (celery/placeholders.py). Nothing but the length depends on them.
--
-- exports: backlog

-- Workers' sweeps update the lists. If none has come by `due`, every script does. This table outlasts a request.
local backlog = { due = 0, shown_at = 0, ready_queues = 0, skips = 0 }

local PLACEHOLDERS, MOST, TOLERATED, PAUSE = 'duly:placeholders', 1000, 20, 300000
local PLACEHOLDER = '{"body":"[[],{},{}]","content-type":"application/json","content-encoding":"utf-8",'
  .. '"headers":{"task":"celery.accumulate","id":"duly-backlog","ignore_result":true},'
  .. '"properties":{"delivery_tag":"duly-backlog","delivery_info":{"exchange":"","routing_key":""}}}'

-- A large group or each has one entry for all the branches that it has yet to start.
local function size_of_ready_queue(key)
  local size = call('ZCARD', key)
  for _, entry in ipairs(call('ZRANGE', key, 0, size < MOST and 2 or 0)) do
    local read, step = pcall(load_entry, entry)
    if read and step and step.count then size = size + math.max(0, step.count - (step.entered or 0) - 1) end
  end
  return size
end

-- Outside the broker's database, a list with the queue's name is somebody else's. Two URLs can name one
-- database, so kombu's own key counts for more than what a sender has concluded from them.
local function list_of(queue)
  local is_brokers = call('HEXISTS', META, 'broker_apart') == 0 or call('EXISTS', '_kombu.binding.' .. queue) == 1
  return is_brokers and queue or PLACEHOLDERS .. ':' .. queue
end

local function resize(queue, wanted)
  local length = redis.pcall('LLEN', queue)
  if type(length) ~= 'number' then return end -- the key is the app's own
  local shown, lost, paused = string.match(call('HGET', PLACEHOLDERS, queue) or '0 0 0', '(%-?%d+) (%-?%d+) (%d+)')
  -- A long list shows a backlog already, and is slow to search. Only clear the end that workers take from.
  if length > 10 * MOST then
    local popped = 0
    while popped < MOST and call('LINDEX', queue, -1) == PLACEHOLDER do
      call('RPOP', queue)
      popped = popped + 1
    end
    if popped > 0 then call('HSET', PLACEHOLDERS, queue, string.format('%d %s %s', shown - popped, lost, paused)) end
    return
  end
  local found = length > 0 and call('LPOS', queue, PLACEHOLDER, 'COUNT', 0) or {}
  -- A worker without duly runs placeholders, so stop giving it more for a while.
  lost, paused = lost + shown - #found, tonumber(paused)
  if lost > TOLERATED then lost, paused = 0, now + PAUSE end
  if paused > now then wanted = 0 end
  local kept = math.min(#found, wanted)
  -- Workers take messages from the right, so no placeholder may be to the right of a real one.
  if #found > 0 and found[#found] >= #found then kept = 0 end
  if kept < #found then call('LREM', queue, kept - #found, PLACEHOLDER) end
  local more = {}
  for index = 1, wanted - kept do more[index] = PLACEHOLDER end
  call_with('LPUSH', queue, more)
  -- A missing one may be with a worker that is about to put it back, so the list must still be watched.
  if wanted == 0 and paused <= now and lost <= 0 then
    call('HDEL', PLACEHOLDERS, queue)
  elseif wanted ~= #found or wanted ~= tonumber(shown) or paused > now then
    call('HSET', PLACEHOLDERS, queue, string.format('%d %d %.0f', wanted, lost, paused))
  end
end

function backlog.show()
  if request.now then return end -- a simulation has no broker
  local sizes, ready_queues, total = {}, call('ZRANGE', READY_QUEUES, 0, -1), 0
  for _, queue in ipairs(call('HKEYS', PLACEHOLDERS)) do sizes[queue] = 0 end
  for _, ready_queue in ipairs(ready_queues) do
    -- No new worker could take the steps that are pinned to a host.
    local queue = string.match(string.gsub(ready_queue, '^alone|', ''), '^([^@|][^|]*)|')
    local list = queue and list_of(queue)
    if list then sizes[list] = (sizes[list] or 0) + size_of_ready_queue('duly:ready:' .. ready_queue) end
  end
  for queue, size in pairs(sizes) do
    resize(queue, math.min(size, MOST))
    total = total + size
  end
  backlog.shown_at, backlog.ready_queues, backlog.skips = now, #ready_queues, math.floor(total / 10)
end

-- To keep a burst of calls quick, the length may fall behind by a tenth. It never misses a queue.
function backlog.without_workers()
  backlog.skips = backlog.skips - 1
  local is_stale = backlog.skips < 0 or now - backlog.shown_at > 500
  if is_stale or call('ZCARD', READY_QUEUES) ~= backlog.ready_queues then backlog.show() end
end

function backlog.on_sweep()
  backlog.due = #request.renew > 0 and now + 4 * request.heartbeat or 0
  if math.abs(now - backlog.shown_at) >= 0.8 * request.heartbeat then backlog.show() end
end
