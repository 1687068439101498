-- Claims: which executor runs which step. The attempt number is the fence.

local function holds(step, executor, attempt)
  return step and step.held and step.executor == executor and step.attempt == attempt
end

-- Whether two live copies of the step would do harm, so that it needs the long lease.
local function guarded(step)
  return step.guarded or step.node.guarded or step.run.guarded
end

local function let_go(step)
  step.held, step.guarded, step.progress, step.ticket = nil, nil, nil, nil
  tally(step.run, 'running', -1)
  save(step)
  free_gates(step)
end

local function again(step)
  if live(step) then ready(step) else abandon(step) end
end

-- For a claim that was never started.
local function give_back(step)
  step.attempt, step.started, step.executor = step.attempt > 1 and step.attempt - 1 or nil, nil, nil
  again(step)
end

-- The step's process is gone. It counts as a crash unless the step was only a bystander.
local function interrupt(step, cause, charged)
  local node = step.node
  local function lost(message)
    return fault('celery.exceptions', 'WorkerLostError', node.name .. ' was interrupted' .. message)
  end
  if charged then step.crashes = (step.crashes or 0) + 1 end
  if live(step) and node.interrupted == 'fail' then
    return fail(step, lost(': ' .. cause .. '. It may have acted, so it was not started again.'))
  elseif live(step) and (step.crashes or 0) >= node.max_crashes then
    return fail(step, lost(' ' .. step.crashes .. ' times, which is its max_crashes. Last: ' .. cause))
  end
  file_attempt(step, 'interrupted', lost(': ' .. cause))
  if live(step) and node.interrupted == 'ask' then
    step.asks = 'rerun'
    return park(step, 'person', node.name .. ' was interrupted and may have acted: ' .. cause)
  end
  if live(step) then step.ticket = 0 end -- it has waited its turn once, so a backlog does not delay it
  again(step)
end

-- Settle everything that an executor holds, bar the steps that `spare` picks. Return whether
-- any were spared.
local function reclaim(executor, settle, spare)
  local held, spared = 'duly:held:' .. executor, false
  for _, entry in ipairs(call('SMEMBERS', held)) do
    local done, kept = isolated(run_in(entry), function()
      local step = load_entry(entry)
      if not step or not holds(step, executor, step.attempt) then return false end
      if spare and spare(step) then return true end
      let_go(step)
      settle(step)
      review(step.run)
    end)
    if done and kept then spared = true else call('SREM', held, entry) end
  end
  return spared
end

local function deregister(executor)
  call('ZREM', LEASES, executor)
  call('DEL', 'duly:executor:' .. executor, 'duly:knows:' .. executor)
end

-- Return true if the flow has been given a limit while this run of it was queued. The run then asks
-- for all of its places anew, as a retry does.
local function meets_new_limit(step)
  local run = step.run
  local today = not run.started and limits_of(run.job and run.job.flow or run.name)
  if not (today and today.flow and (today.concurrency or today.rate)) or run.parked or run.granted then return end
  local gates, has = run.gates or {}, {}
  for _, gate in ipairs(gates) do has[string.match(gate.name, '^the (%a+) limit of ') or ''] = true end
  local new = {}
  for _, kind in ipairs({ 'concurrency', 'rate' }) do
    if today[kind] and not has[kind] and not string.find(today[kind].name, '{') then new[#new + 1] = today[kind] end
  end
  if #new == 0 then return end
  free_gates(step)
  if run.gates then free_gates(load_step(run, 'start')) end
  for _, gate in ipairs(new) do gates[#gates + 1] = gate end
  for _, gate in ipairs(gates) do gate.overlap = nil end
  run.gates, run.generation, run.listed = gates, (run.generation or 0) + 1, nil
  begin(run)
  return true
end

-- Take a step off its lane. Return it if it is work for an executor and may start now.
local function take(step, lane, room)
  budget = budget - 1
  -- A retry can leave an entry behind in a lane that its step no longer belongs to.
  if not step or not step.listed or lane_of(step) ~= lane then return end
  if step.generation ~= step.run.generation then
    step.listed = nil
    return abandon(step)
  end
  unlist(step)
  mark_granted(step, nil)
  local node, run = step.node, step.run
  local expires = not run.started and run.expires or not step.attempt
    and (node.expires or node.expires_in and step.queued and step.queued + node.expires_in)
  if not live(step) then
    abandon(step)
  elseif run.restored and on_hold() then
    park(step, 'timer', 'held since a restore, until that is approved in the inbox', now + 5000)
  elseif step.deferred then
    start(step)
  elseif step.count then
    widen(step, room)
  elseif expires and expires < now then
    abandon(step)
    halt(step, 'cancelled', step.node.name .. ' expired before it could start')
  elseif not meets_new_limit(step) and (not gates_of(step) or admit(step)) then
    return step
  end
end

-- Offer a lane's oldest entries to `accept`, until it declines one.
local function drain(lane, most, accept)
  local key, used = 'duly:lane:' .. lane, 0
  for _, entry in ipairs(call('ZRANGE', key, 0, most - 1)) do
    if budget <= 0 then break end
    -- Left at the head of its lane, a damaged entry would fail every executor's every request.
    local read, accepted = pcall(accept, entry)
    if not read then
      give_up(run_in(entry), 'its step at ' .. string.match(entry, '^%S*') .. ' is damaged: ' .. message_of(accepted))
    elseif not accepted then
      break
    end
    used = used + 1
  end
  if used > 0 then call('ZREMRANGEBYRANK', key, 0, used - 1) end
  stirred[lane] = true
end

local function conclude(reply)
  enqueue()
  local given_up = {}
  for _, run in ipairs(changed) do
    local written, why = pcall(write, run)
    if not written then -- go back to its stored record; giving that up adds it to `changed` again
      runs[run.id] = nil
      if given_up[run.id] or not load_run(run.id) then error(why) end
      given_up[run.id] = true
      give_up(run.id, message_of(why))
    end
  end
  reply.timer = soonest and soonest - now
  return cjson.encode(reply)
end
