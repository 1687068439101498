-- Look at some of the open runs, for any that nothing would ever move again.
--
-- A run's records are written last, and all at once, so they are the truth. A ready queue, a timer or a
-- wait list that disagrees with them is corrected. A run that cannot be corrected is failed.
--
-- request: fix    false only reports
--          cursor  where a report goes on; mending keeps its own cursor in duly:meta
-- reply:   RepairReply

local faults, semaphores_seen = {}, {}

local function found(run, what, fix)
  faults[#faults + 1] = { run.id, what }
  if not request.fix then return end
  fix()
  put(run, 'run', run)
  advance_ending(run)
end

local function lacks(key, member)
  return not call('ZSCORE', key, member)
end

-- Return the run that has the only permit of the semaphore that a step waits for.
local function sole_holder(step)
  local semaphore = next_semaphore(step)
  local holder = not semaphore.per and size_of(semaphore, step.run) == 1 and call('ZRANGE', 'duly:semaphore:' .. semaphore.name, 0, 0)[1]
  return holder and string.match(holder, '^start (.*)')
end

-- Whether `run` cannot end before `other` does, because it waits for a child or a lock that waits so.
local function waits_for(run, other, seen)
  if run == other then return true end
  if not run or seen[run] or work_left <= 0 then return false end
  seen[run], work_left = true, work_left - 10
  for _, entry in ipairs(call('SRANDMEMBER', 'duly:parked:' .. run.id, 10)) do
    local step = load_entry(entry)
    local blocker = step and (step.wait == 'child' and step.child or step.wait == 'semaphore' and sole_holder(step))
    if blocker and waits_for(load_run(blocker), other, seen) then return true end
  end
  return false
end

local function check_semaphore(step)
  local run, semaphore = step.run, next_semaphore(step)
  local permits = 'duly:semaphore:' .. semaphore.name
  local owner = sole_holder(step)
  -- Damage in the owner's records is found when it has its own turn, and is not this run's.
  local read_all, is_cycle = pcall(function() return owner and waits_for(load_run(owner), run, {}) end)
  if read_all and is_cycle then
    local why = 'it waits for ' .. in_words(semaphore) .. ', which run ' .. owner .. ' keeps until this one has ended'
    return found(run, why, function()
      unpark(step)
      release_semaphores(step)
      local fix = '. A flow and its own steps or children need different locks, always taken in one order.'
      fail(step, make_error('duly.errors', 'Deadlock', step.node.name .. ' can never start: ' .. why .. fix), true)
    end)
  end
  if semaphores_seen[permits] then return end
  semaphores_seen[permits] = true
  for _, entry in ipairs(call('ZRANGEBYSCORE', permits, 'inf', 'inf', 'LIMIT', 0, 20)) do
    local read, holder = pcall(load_entry, entry)
    local its = read and holder and holder.permits and holder.run
    if not its or (its.ended and not (its.running or its.parked or its.granted)) then
      found(run, in_words(semaphore) .. ' is held by ' .. entry .. ', which has ended', function()
        call('ZREM', permits, entry)
        grant_waiters(semaphore.name)
      end)
    end
  end
  if step.wait == 'semaphore' and lacks(TIMERS, 'semaphore ' .. semaphore.name) and has_permit(semaphore, run) then
    found(run, 'it waits for ' .. in_words(semaphore) .. ', which is free', function() grant_waiters(semaphore.name) end)
  elseif semaphore.per and request.fix and lacks(TIMERS, 'semaphore ' .. semaphore.name) then
    set_rate_timer(semaphore.name)
  end
end

local function check_child(step)
  local child = load_run(step.child)
  if not child then error({ err = 'its child run ' .. step.child .. ' is gone' }) end
  if child.ended then
    found(step.run, 'its child run has ended unheard', function()
      unpark(step)
      if is_live(step) then take_child_result(step, child) else abandon(step) end
    end)
  elseif lacks(OPEN, child.id) then
    found(child, 'it is not among the open runs', function() call('ZADD', OPEN, child.created, child.id) end)
  end
end

local function check_wait(step)
  local run, name = step.run, step.node.name
  local function restore(what, key, score)
    if lacks(key, step.entry) then
      found(run, name .. ' has lost its ' .. what, function() call('ZADD', key, score or next_sequence(), step.entry) end)
    end
  end
  -- A delay that began while the clock was ahead begins again, or it would last until the clock caught up.
  if request.fix and step.since and step.since > now + 1000 then
    step.due, step.since = step.due - (step.since - now), now
    set_timer(step.entry, step.due)
    save(step)
  end
  if step.due then restore('timer', TIMERS, step.due) end
  if step.wait == 'child' and not step.due then return check_child(step) end
  if not is_live(step) then return end
  if step.wait == 'person' then
    restore('item in the inbox', INBOX, now)
  elseif step.wait == 'event' then
    restore('place among the listeners', step.wait_list)
  elseif step.wait == 'semaphore' then
    restore('place in the wait list', step.wait_list, priority_of(step) * PRIORITY + step.sequence)
    check_semaphore(step)
  elseif not step.due then
    error({ err = name .. ' waits for a time that it does not have' })
  end
end

local function check_step(step)
  local run, name, held = step.run, step.node.name, 'duly:claims:' .. (step.executor or '')
  if (step.wait or step.granted) and call('SISMEMBER', 'duly:parked:' .. run.id, step.entry) == 0 then
    found(run, name .. " is not among its run's waits", function()
      call('SADD', 'duly:parked:' .. run.id, step.entry)
      run.clearing_waits = run.ending and true
    end)
  end
  if step.claimed and lacks(LEASES, step.executor) then
    found(run, name .. ' is held by an executor that is gone', function()
      release_claim(step)
      interrupt(step, 'its worker stopped answering', true)
    end)
  elseif step.claimed and call('SISMEMBER', held, step.entry) == 0 then
    found(run, name .. " is not among its executor's claims", function() call('SADD', held, step.entry) end)
  elseif step.wait then
    check_wait(step)
  elseif step.enqueued and is_live(step) then
    local ready_queue = ready_queue_of(step)
    if lacks('duly:ready:' .. ready_queue, step.entry) or lacks(READY_QUEUES, ready_queue) then
      found(run, name .. ' is ready, but in no queue', function()
        newly_ready[#newly_ready + 1], touched_queues[ready_queue] = step, true
      end)
    end
  end
end

-- Return the cursor for the rest of its steps, if one page did not hold them all.
local function check_run(id, cursor, size)
  local run = load_run(id)
  if not run then error({ err = 'its record is gone' }) end
  if run.ended then
    return found(run, 'it has ended, but is among the open runs', function() call('ZREM', OPEN, id) end)
  end
  if run.writes.run then return cursor end -- mending another has moved it, and its steps are not written yet
  local page = call('HSCAN', run.key, cursor or 0, 'MATCH', 'step:*', 'COUNT', size)
  local active, counts = {}, { running = 0, parked = 0, granted = 0, enqueued = 0 }
  for index = 1, #page[2], 2 do
    local text = page[2][index + 1]
    -- Most steps have ended, and are not worth decoding.
    local step = not string.find(text, '"state":%s*"succeeded"') and load_step(run, string.sub(page[2][index], 6))
    if step then
      local is = { running = step.claimed, parked = step.wait, granted = step.granted, enqueued = step.enqueued and is_live(step) }
      for counter, yes in pairs(is) do counts[counter] = counts[counter] + (yes and 1 or 0) end
      if step.claimed or step.wait or step.enqueued then active[#active + 1] = step end
    end
  end
  local whole = not cursor and page[1] == '0'
  for counter, count in pairs(whole and counts or {}) do
    if (run[counter] or 0) ~= count and counter ~= 'enqueued' then
      found(run, 'its count of ' .. counter .. ' steps is wrong', function() run[counter] = count > 0 and count or nil end)
    end
  end
  local enqueued = run.enqueued and (not run.ending or run.cleaning)
  if whole then enqueued = counts.enqueued > 0 end
  local idle = not (run.running or run.parked or run.granted or enqueued)
  if idle and not run.writes.run and lacks(TIMERS, 'run ' .. id) then
    error({ err = 'none of its steps is ready, running or waiting' })
  end
  for _, step in ipairs(active) do
    if not run.writes.run then check_step(step) end -- after one repair, the rest wait for the next look
  end
  return page[1] ~= '0' and page[1] or nil
end

-- A large run gets one page of its steps in each pass, so that it holds up no other's turn.
local kept = request.cursor or request.fix and call('HGET', META, 'repairing')
local place = kept and cjson.decode(kept) or { runs = '0', steps = {} }
local page = call('ZSCAN', OPEN, place.runs, 'COUNT', 50)
local size, ids = math.max(40, math.floor(4000 / math.max(2, #page[2]))), {}
for index = 1, #page[2], 2 do ids[#ids + 1] = page[2][index] end
for _, id in ipairs(ids) do
  local read, rest = pcall(check_run, id, place.steps[id], size)
  place.steps[id] = read and rest or nil
  if not read then
    faults[#faults + 1] = { id, message_of(rest) }
    if request.fix then fail_damaged_run(id, message_of(rest)) end
  end
end
for id in pairs(page[1] == '0' and place.steps or {}) do
  if lacks(OPEN, id) then place.steps[id] = nil end
end
place.runs = page[1]
local cursor = (place.runs ~= '0' or next(place.steps)) and cjson.encode(place) or nil
if request.fix and cursor then call('HSET', META, 'repairing', cursor) end
if request.fix and kept and not cursor then call('HDEL', META, 'repairing') end
return write_and_reply({ faults = faults, checked = #ids, cursor = cursor })
