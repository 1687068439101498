-- `first`, whose branches race, and what becomes of work that is no longer wanted: a branch that has lost,
-- or a call of a function flow that has failed or been cancelled. The rest of the run goes on.
--
-- exports: nothing

function races.is_dropped(step)
  local owner, branch = owner_of(step)
  while owner do
    local kind = owner.node.kind
    if kind == 'first' and owner.chosen and owner.chosen ~= branch then return true end
    if kind == 'function' and frame_of(step.run, branch).ended then return true end
    owner, branch = owner_of(owner)
  end
  return false
end

local function branch_address(owner, index)
  if owner.node.kind == 'each' then return owner.prefix .. owner.node.first .. owner.indices .. '.' .. index end
  return owner.prefix .. (owner.node.first + index) .. owner.indices
end

local function drop_step(step, has_lost)
  if step.claimed then
    step.stopping = has_lost or nil
    if has_lost then call('SADD', CANCELLING, step.entry) end
    return save(step)
  end
  if step.wait == 'child' then return stop_run(load_run(step.child), 'cancelled', 'its parent no longer waits for it') end
  if step.wait then unpark(step) end
  if step.enqueued then dequeue(step) end
  if step.state == 'queued' or step.state == 'running' then abandon(step) end
end

-- Cancel all that has been entered from `address` on. If it `has_lost`, its running steps are stopped too,
-- and it gives back its events. If it has failed, they finish and are recorded, for a retry.
function races.drop(run, address, has_lost)
  run.has_dropped = true
  local waiting = { address }
  while #waiting > 0 and work_left > 0 do
    local step = load_step(run, table.remove(waiting))
    if step and step.generation == run.generation then
      work_left = work_left - 1
      local node = step.node
      if step.state == 'succeeded' and node.next then waiting[#waiting + 1] = step.prefix .. node.next .. step.indices end
      if step.frame then waiting[#waiting + 1] = step.frame .. '0' end
      for index = 0, math.min(step.entered or node.count, work_left) - 1 do
        if step.count or node.kind ~= 'each' then waiting[#waiting + 1] = branch_address(step, index) end
      end
      if has_lost and step.heard then give_back(step) end
      drop_step(step, has_lost)
    end
  end
  -- It is too large for one script. What is left is no longer live, and a later script cancels its waits.
  if work_left <= 0 then
    run.clearing_waits = true
    set_timer('run ' .. run.id, now)
  end
end

-- A branch has ended, with an output or without.
function races.decide(owner, branch)
  local is_open = not owner.chosen
  owner.chosen, owner.won = branch, nil
  save(owner)
  for index = 0, is_open and owner.node.count - 1 or -1 do
    if index ~= branch then races.drop(owner.run, branch_address(owner, index), true) end
  end
end

function races.win(owner, branch, value, generation)
  races.decide(owner, branch)
  owner.won = true
  put(owner.run, 'part:' .. owner.address .. ':0', owner.node.labels[branch + 1])
  put(owner.run, 'part:' .. owner.address .. ':1', value)
  finish(owner, '*2:' .. owner.address, generation)
end

-- A retry keeps the winner. A race that a failure has ended is run again.
function starters.first(step)
  step.state, step.started = 'running', step.started or now
  if step.won then return enter_inside(step, branch_address(step, step.chosen), step.input) end
  step.chosen = nil
  for index = 0, step.node.count - 1 do
    if not step.chosen and is_live(step) then enter_inside(step, branch_address(step, index), step.input) end
  end
end
