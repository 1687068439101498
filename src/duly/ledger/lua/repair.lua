-- Look at some of the open runs for any that nothing would ever wake.
--
-- A run's records are written last, and all together. So they are the truth, and a queue, a timer or
-- a wait list that disagrees is put right from them. A run that cannot be mended is failed.
--
-- request: mend    false only reports
--          cursor  where a report goes on; mending keeps its own place in duly:meta
-- reply:   faults, each [run, what is wrong]; checked, a count of runs; cursor, unless all were seen

local faults, gates_seen = {}, {}

local function found(run, what, mend)
  faults[#faults + 1] = { run.id, what }
  if not request.mend then return end
  mend()
  put(run, 'run', run)
  review(run)
end

local function lacks(key, member)
  return not call('ZSCORE', key, member)
end

-- Return the run that has the only place of the gate at which a step waits.
local function sole_holder(step)
  local gate = next_gate(step)
  local holder = not gate.per and size_of(gate, step.run) == 1 and call('ZRANGE', 'duly:gate:' .. gate.name, 0, 0)[1]
  return holder and string.match(holder, '^start (.*)')
end

-- Whether `run` cannot end before `other` does, because it waits for a child or a lock that waits so.
local function waits_for(run, other, seen)
  if run == other then return true end
  if not run or seen[run] or budget <= 0 then return false end
  seen[run], budget = true, budget - 10
  for _, entry in ipairs(call('SRANDMEMBER', 'duly:parked:' .. run.id, 10)) do
    local step = load_entry(entry)
    local blocker = step and (step.wait == 'child' and step.child or step.wait == 'gate' and sole_holder(step))
    if blocker and waits_for(load_run(blocker), other, seen) then return true end
  end
  return false
end

local function check_gate(step)
  local run, gate = step.run, next_gate(step)
  local places = 'duly:gate:' .. gate.name
  local owner = sole_holder(step)
  -- Damage in the owner's records is found when it has its own turn, and is not this run's.
  local read_all, is_cycle = pcall(function() return owner and waits_for(load_run(owner), run, {}) end)
  if read_all and is_cycle then
    local why = 'it waits for ' .. gate.name .. ', which run ' .. owner .. ' keeps until this one has ended'
    return found(run, why, function()
      unpark(step)
      free_gates(step)
      local fix = '. A flow and its own steps or children need different locks, always taken in one order.'
      fail(step, fault('duly.errors', 'Deadlock', step.node.name .. ' can never start: ' .. why .. fix), true)
    end)
  end
  if gates_seen[places] then return end
  gates_seen[places] = true
  for _, entry in ipairs(call('ZRANGEBYSCORE', places, 'inf', 'inf', 'LIMIT', 0, 20)) do
    local read, holder = pcall(load_entry, entry)
    local its = read and holder and holder.passed and holder.run
    if not its or (its.ended and not (its.running or its.parked or its.granted)) then
      found(run, gate.name .. ' is held by ' .. entry .. ', which has ended', function()
        call('ZREM', places, entry)
        serve_line(gate.name)
      end)
    end
  end
  if step.wait == 'gate' and lacks(TIMERS, 'gate ' .. gate.name) and has_place(gate, run) then
    found(run, 'it waits for ' .. gate.name .. ', which is free', function() serve_line(gate.name) end)
  elseif gate.per and request.mend and lacks(TIMERS, 'gate ' .. gate.name) then
    watch_rate(gate.name)
  end
end

local function check_child(step)
  local child = load_run(step.child)
  if not child then error({ err = 'its child run ' .. step.child .. ' is gone' }) end
  if child.ended then
    found(step.run, 'its child run has ended unheard', function()
      unpark(step)
      if live(step) then hear_child(step, child) else abandon(step) end
    end)
  elseif lacks(OPEN, child.id) then
    found(child, 'it is not among the open runs', function() call('ZADD', OPEN, child.created, child.id) end)
  end
end

local function check_wait(step)
  local run, name = step.run, step.node.name
  local function restore(what, key, score)
    if lacks(key, step.entry) then
      found(run, name .. ' has lost its ' .. what, function() call('ZADD', key, score or ticket(), step.entry) end)
    end
  end
  if step.due then restore('timer', TIMERS, step.due) end
  if step.wait == 'child' and not step.due then return check_child(step) end
  if not live(step) then return end
  if step.wait == 'person' then
    restore('item in the inbox', INBOX, now)
  elseif step.wait == 'event' then
    restore('place among the listeners', step.line)
  elseif step.wait == 'gate' then
    restore('place in the wait list', step.line, priority_of(step) * PRIORITY + step.ticket)
    check_gate(step)
  elseif not step.due then
    error({ err = name .. ' waits for a time that it does not have' })
  end
end

local function check_step(step)
  local run, name, held = step.run, step.node.name, 'duly:held:' .. (step.executor or '')
  if (step.wait or step.granted) and call('SISMEMBER', 'duly:parked:' .. run.id, step.entry) == 0 then
    found(run, name .. " is not among its run's waits", function()
      call('SADD', 'duly:parked:' .. run.id, step.entry)
      run.unswept = run.ending and true
    end)
  end
  if step.held and lacks(LEASES, step.executor) then
    found(run, name .. ' is held by an executor that is gone', function()
      let_go(step)
      interrupt(step, 'its worker stopped answering', true)
    end)
  elseif step.held and call('SISMEMBER', held, step.entry) == 0 then
    found(run, name .. " is not among its executor's claims", function() call('SADD', held, step.entry) end)
  elseif step.wait then
    check_wait(step)
  elseif step.listed and live(step) then
    local lane = lane_of(step)
    if lacks('duly:lane:' .. lane, step.entry) or lacks(LANES, lane) then
      found(run, name .. ' is ready, but in no queue', function() fresh[#fresh + 1] = step end)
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
  local active, counts = {}, { running = 0, parked = 0, granted = 0, listed = 0 }
  for index = 1, #page[2], 2 do
    local text = page[2][index + 1]
    -- Most steps have ended, and are not worth decoding.
    local step = not string.find(text, '"state":%s*"succeeded"') and load_step(run, string.sub(page[2][index], 6))
    if step then
      local is = { running = step.held, parked = step.wait, granted = step.granted, listed = step.listed and live(step) }
      for counter, yes in pairs(is) do counts[counter] = counts[counter] + (yes and 1 or 0) end
      if step.held or step.wait or step.listed then active[#active + 1] = step end
    end
  end
  local whole = not cursor and page[1] == '0'
  for counter, count in pairs(whole and counts or {}) do
    if (run[counter] or 0) ~= count and counter ~= 'listed' then
      found(run, 'its count of ' .. counter .. ' steps is wrong', function() run[counter] = count > 0 and count or nil end)
    end
  end
  local listed = run.listed and (not run.ending or run.cleaning)
  if whole then listed = counts.listed > 0 end
  local idle = not (run.running or run.parked or run.granted or listed)
  if idle and not run.writes.run and lacks(TIMERS, 'run ' .. id) then
    error({ err = 'none of its steps is ready, running or waiting' })
  end
  for _, step in ipairs(active) do
    if not run.writes.run then check_step(step) end -- after one repair, the rest wait for the next look
  end
  return page[1] ~= '0' and page[1] or nil
end

-- A large run gets one page of its steps in each pass, so that it holds up no other's turn.
local kept = request.cursor or request.mend and call('HGET', META, 'repairing')
local place = kept and cjson.decode(kept) or { runs = '0', steps = {} }
local page = call('ZSCAN', OPEN, place.runs, 'COUNT', 50)
local size, ids = math.max(40, math.floor(4000 / math.max(2, #page[2]))), {}
for index = 1, #page[2], 2 do ids[#ids + 1] = page[2][index] end
for _, id in ipairs(ids) do
  local read, rest = pcall(check_run, id, place.steps[id], size)
  place.steps[id] = read and rest or nil
  if not read then
    faults[#faults + 1] = { id, message_of(rest) }
    if request.mend then give_up(id, message_of(rest)) end
  end
end
for id in pairs(page[1] == '0' and place.steps or {}) do
  if lacks(OPEN, id) then place.steps[id] = nil end
end
place.runs = page[1]
local cursor = (place.runs ~= '0' or next(place.steps)) and cjson.encode(place) or nil
if request.mend and cursor then call('HSET', META, 'repairing', cursor) end
if request.mend and kept and not cursor then call('HDEL', META, 'repairing') end
return conclude({ faults = faults, checked = #ids, cursor = cursor })
