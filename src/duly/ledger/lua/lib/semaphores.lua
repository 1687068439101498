-- Locks, concurrency limits, rate limits and a job's overlap rule are all semaphores: a name with `limit`
-- permits. A rate limit's permit is released `per` milliseconds after its step starts.
--
-- A step acquires its semaphores one at a time, keeps the permits that it has, and is in at most one wait
-- list. All steps go in the order of the semaphores' ranks, so no two can deadlock. (Taking all permits
-- or none would move a whole wait list back and forth between two semaphores at every release.)

local on_acquired -- function(step), in nodes.lua: what follows once a waiting step has its permits

local function semaphores_of(step)
  return step.semaphores or step.node.semaphores
end

local function by_rank(one, other)
  return one.rank < other.rank or (one.rank == other.rank and one.name < other.name)
end

local limits -- by step or flow: what the workers' code says now, as limits.lua has recorded it

local function limits_of(owner)
  if limits[owner] == nil then limits[owner] = cjson.decode(call('HGET', LIMITS, owner) or 'false') end
  return limits[owner]
end

-- Return a semaphore's limit and window. Those of a step or flow follow edits to its code.
local function size_of(semaphore, run)
  local current = semaphore.owner and limits_of(semaphore.owner)
  local own = current and current[semaphore.kind]
  if own then return own.limit, own.per end
  -- The code has no such limit. Either it was removed, or the run comes from newer code.
  return current and run.created < current.since and math.huge or semaphore.limit, semaphore.per
end

local function in_words(semaphore)
  local subject = string.match(semaphore.name, ':(.*)')
  if semaphore.kind == 'lock' then return 'the lock ' .. subject end
  if semaphore.kind == 'overlap' then return 'the last run of ' .. string.gsub(subject, '|(.*)', ' (%1)') end
  local kind = semaphore.kind == 'order' and 'order' or semaphore.kind .. ' limit'
  return 'the ' .. kind .. ' of ' .. string.gsub(subject, '|', ' for ', 1)
end

local function has_permit(semaphore, run)
  local permits, limit, per = 'duly:semaphore:' .. semaphore.name, size_of(semaphore, run)
  if per then call('ZREMRANGEBYSCORE', permits, '-inf', now) end
  if per ~= semaphore.per then call('ZREMRANGEBYSCORE', permits, '(' .. now + per, '(inf') end -- its window has been shortened
  return call('ZCARD', permits) < limit
end

local function is_free(semaphore, run)
  return has_permit(semaphore, run) and call('EXISTS', 'duly:waitlist:' .. semaphore.name) == 0
end

-- Set a timer for when a rate limit's oldest permit is released, to grant it or to remove the key.
local function set_rate_timer(name)
  local first = call('ZRANGE', 'duly:semaphore:' .. name, 0, 0, 'WITHSCORES')
  if first[1] and first[2] ~= 'inf' then set_timer('semaphore ' .. name, tonumber(first[2])) end
end

local function next_semaphore(step)
  table.sort(semaphores_of(step), by_rank)
  return semaphores_of(step)[(step.permits or 0) + 1]
end

local function take_permit(step, semaphore)
  call('ZADD', 'duly:semaphore:' .. semaphore.name, 'inf', step.entry)
  step.permits = (step.permits or 0) + 1
  save(step)
end

-- Return true if the step now has all its permits. If not, it has joined a wait list.
local function acquire(step)
  local semaphore = next_semaphore(step)
  while semaphore do
    -- A job and its flow may name the same lock.
    local own = step.permits and call('ZSCORE', 'duly:semaphore:' .. semaphore.name, step.entry)
    if not own and not is_free(semaphore, step.run) then
      step.sequence, step.wait_list = step.sequence or next_sequence(), 'duly:waitlist:' .. semaphore.name
      park(step, 'semaphore', 'waiting for ' .. in_words(semaphore))
      local score = priority_of(step) * PRIORITY + step.sequence
      -- Flows and jobs take turns at a limit, as in a ready queue. A lock goes by age alone.
      if semaphore.kind == 'concurrency' or semaphore.kind == 'rate' then
        local queue = places.read(step.wait_list, step.wait_list)
        score = places.score(queue, step, priority_of(step))
        places.write(queue)
      end
      call('ZADD', step.wait_list, score, step.entry)
      return false
    end
    take_permit(step, semaphore)
    semaphore = next_semaphore(step)
  end
  step.token = step.token or next_sequence() -- a fencing token: each holder's is higher than the last
  return true
end

-- A rate's window starts with the step and not with the permit, or queued steps would start in a burst.
local function start_rates(step)
  for _, semaphore in ipairs(semaphores_of(step)) do
    if semaphore.per then
      call('ZREM', 'duly:semaphore:' .. semaphore.name, step.entry)
      call('ZADD', 'duly:semaphore:' .. semaphore.name, now + select(2, size_of(semaphore, step.run)), step.token)
      set_rate_timer(semaphore.name)
    end
  end
end

-- Undo start_rates() for a step that has not started after all, so that its permits are released at once.
local function cancel_rates(step)
  for _, semaphore in ipairs(semaphores_of(step)) do
    if semaphore.per and call('ZREM', 'duly:semaphore:' .. semaphore.name, step.token) == 1 then
      call('ZADD', 'duly:semaphore:' .. semaphore.name, 'inf', step.entry)
    end
  end
end

local function grant_waiters(name)
  local wait_list = 'duly:waitlist:' .. name
  while work_left > 0 do
    local entry = call('ZRANGE', wait_list, 0, 0)[1]
    if not entry then return end
    local read, step = pcall(load_entry, entry) -- a damaged one must not fail the run that frees the semaphore
    step = read and step
    work_left = work_left - 3
    if step and step.wait_list == wait_list and is_live(step) then
      if not has_permit(next_semaphore(step), step.run) then return end
      unpark(step)
      take_permit(step, next_semaphore(step))
      if acquire(step) then on_acquired(step) end
    else
      call('ZREM', wait_list, entry) -- its run is ending, and clears up the step itself
    end
  end
  set_timer('semaphore ' .. name, now)
end

-- A step that has its permits but no executor yet is listed with its run's parked steps. That way the
-- end of the run releases the permits at once, without waiting for a worker to look at the step.
local function mark_granted(step, granted)
  if step.granted == granted then return end
  step.granted = granted
  add_to(step.run, 'granted', granted and 1 or -1)
  call(granted and 'SADD' or 'SREM', 'duly:parked:' .. step.run.id, step.entry)
end

local function release_semaphores(step)
  if not step.permits then return end
  step.permits, step.token, step.sequence = nil, nil, nil
  mark_granted(step, nil)
  save(step)
  local freed = {}
  for _, semaphore in ipairs(semaphores_of(step)) do
    if call('ZREM', 'duly:semaphore:' .. semaphore.name, step.entry) == 1 then freed[#freed + 1] = semaphore end
  end
  for _, semaphore in ipairs(freed) do grant_waiters(semaphore.name) end
end
