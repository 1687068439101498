-- Steps that are pinned to a host wait in that host's own ready queues. This deals with the queues that no
-- executor serves: a step that only prefers the host goes to any other, and the rest fail after a wait.

local UNSERVED = 'duly:unserved'

local function is_served(ready_queue)
  for _, executor in ipairs(call('ZRANGE', LEASES, 0, -1)) do
    if call('ZSCORE', 'duly:serves:' .. executor, ready_queue) then return true end
  end
end

local function fail_for_lost_host(step)
  local message = step.node.name .. ' must run on ' .. step.host .. ', where its run has its files, '
    .. 'and no worker there has served it for ' .. math.ceil(step.run.host_wait / 1000) .. 's. '
    .. '`duly retry` does the work again on another host.'
  step.run.host_lost = true
  fail(step, make_error('celery.exceptions', 'WorkerLostError', message))
end

-- Return true if the entry leaves its ready queue.
local function settle_unserved(step, ready_queue, waited)
  if not step or not step.enqueued or ready_queue_of(step) ~= ready_queue then return true end
  if not is_live(step) then
    take_ready(step, ready_queue)
  elseif step.node.host == 'preferred' then
    step.host, newly_ready[#newly_ready + 1] = nil, step
    save(step)
  elseif waited >= step.run.host_wait then
    dequeue(step)
    release_semaphores(step)
    fail_for_lost_host(step)
    advance_ending(step.run)
  else
    return false
  end
  return true
end

-- After an outage, every host gets its whole wait again.
local function check_pinned_queues(after_outage)
  local noted, since = call('HGETALL', UNSERVED), {}
  for index = 1, after_outage and 0 or #noted, 2 do since[noted[index]] = noted[index + 1] end
  if #noted > 0 then call('DEL', UNSERVED) end
  for _, ready_queue in ipairs(call('ZRANGE', READY_QUEUES, 0, -1)) do
    if (string.find(ready_queue, '^@') or string.find(ready_queue, '^alone|@')) and not is_served(ready_queue) then
      local key, lost = 'duly:ready:' .. ready_queue, tonumber(since[ready_queue]) or now
      call('HSET', UNSERVED, ready_queue, lost)
      for _, entry in ipairs(call('ZRANGE', key, 0, 49)) do
        if work_left <= 0 then break end
        work_left = work_left - 2
        local done, leaves = isolated(run_in(entry), function() return settle_unserved(load_entry(entry), ready_queue, now - lost) end)
        if leaves or not done then call('ZREM', key, entry) end
      end
      touched_queues[ready_queue] = true
    end
  end
end
