-- Finds the steps for which a worker should start a spare executor, because its others are busy with slow steps.

local function has_waited(step)
  return math.abs(now - (step.queued or 0)) >= request.heartbeat
end

local running -- the flows and tenants whose steps this worker's executors have

local function has_an_executor(run)
  if not (run.fair and request.busy_with[run.name]) then return request.busy_with[run.name] end
  if not running then
    running = {}
    for _, executor in ipairs(request.renew) do
      for _, entry in ipairs(call('SRANDMEMBER', 'duly:claims:' .. executor, 5)) do -- only an event loop has more
        local read, other = pcall(load_run, run_in(entry))
        if read and other and other.fair then running[other.name .. ' ' .. other.fair] = true end
      end
    end
  end
  return running[run.name .. ' ' .. run.fair]
end

-- Give a step the priority `starved` if nothing of its flow, job or tenant runs on this worker, and nothing that
-- waits has a better priority. Only one step has that at a time, so it cannot become a backlog itself.
local function promote_starved_step()
  local seen, best = {}, nil
  for _, executor in ipairs(request.renew) do
    local served = call('ZINTER', 2, READY_QUEUES, 'duly:serves:' .. executor, 'WEIGHTS', 1, 0, 'WITHSCORES')
    for index = 1, #served, 2 do
      local name = served[index]
      best = best or math.floor(served[index + 1] / PRIORITY)
      if best < 0 or work_left <= 0 then return end
      local key, last = 'duly:ready:' .. name, (best + 1) * PRIORITY - 1
      for _, entry in ipairs(seen[name] and {} or call('ZRANGE', key, 0, last, 'BYSCORE', 'LIMIT', 0, 10)) do
        work_left = work_left - 5
        local read, step = pcall(load_entry, entry)
        if read and step and has_waited(step) and not has_an_executor(step.run) then
          call('ZADD', key, priorities.starved * PRIORITY + 1, entry)
          touched_queues[name] = true
          return flush_ready_queues()
        end
      end
      seen[name] = true
    end
  end
end

-- Return the priority of the most urgent step that this worker has been too busy to claim, if it is below 0.
local function passed_over()
  if call('ZCOUNT', READY_QUEUES, '-inf', -1) == 0 then return end
  local found
  for _, executor in ipairs(request.renew) do
    for _, name in ipairs(urgent_queues('duly:serves:' .. executor, priorities.starved)) do
      local head = call('ZRANGE', 'duly:ready:' .. name, 0, 0, 'WITHSCORES')
      local read, step = pcall(load_entry, head[1])
      if head[1] and (not (read and step) or has_waited(step)) then
        found = math.min(found or priorities.starved, math.floor(head[2] / PRIORITY))
      end
    end
  end
  return found
end
