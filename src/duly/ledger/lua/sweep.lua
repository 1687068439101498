-- Every worker's heartbeat: renew its executors' leases, end the leases that have run out, and fire due timers.
--
-- request: renew   its executors
--          heartbeat  the time between heartbeats, in milliseconds like the rest
--          lease   the lease of an executor that has not recorded its own
--          longer  how much longer the lease is for an exclusive step
--          busy_with  if all its executors are busy and it may start a spare: the flows and jobs they run
-- reply:   SweepReply
-- include: hosts
-- include: spares

-- If no worker at all has renewed, the server was down or the host asleep. Extend the leases by that gap.
local gap = now - (tonumber(call('HGET', META, 'heartbeat')) or now)
call('HSET', META, 'heartbeat', now)
-- A clock that was set back, or a new primary's, must not keep a dead worker's lease in the future.
if gap > 3 * request.heartbeat or gap < 0 then
  local shift = gap < 0 and gap or gap - 3 * request.heartbeat
  local leases = call('ZRANGE', LEASES, 0, -1, 'WITHSCORES')
  for index = 1, #leases, 2 do
    call('ZADD', LEASES, math.min(now, leases[index + 1] + shift), leases[index])
  end
end

local gone, silent, others = {}, {}, {}
for _, executor in ipairs(request.renew) do
  if call('ZSCORE', LEASES, executor) then
    call('ZADD', LEASES, now, executor)
  else
    gone[#gone + 1] = executor
  end
end

local late = call('ZRANGEBYSCORE', LEASES, '-inf', now - 2 * request.heartbeat, 'WITHSCORES')
for index = 1, #late, 2 do
  local executor, silence = late[index], now - late[index + 1]
  local about, own = unpack(call('HMGET', 'duly:executor:' .. executor, 'about', 'lease'))
  local lease = tonumber(own) or request.lease
  silent[executor] = about or nil
  if silence >= lease and work_left > 0 then
    local spared = reclaim(executor, function(step)
      work_left = work_left - 1
      interrupt(step, 'its worker stopped answering', true)
    end, silence < lease + request.longer and is_exclusive)
    if not spared then deregister(executor) end
  end
end

-- Among a few workers, each can watch the processes of those on its own host between heartbeats.
if call('ZCARD', LEASES) <= 32 then
  for _, executor in ipairs(call('ZRANGE', LEASES, 0, -1)) do others[executor] = true end
  for _, executor in ipairs(request.renew) do others[executor] = nil end
  for executor in pairs(others) do others[executor] = call('HGET', 'duly:executor:' .. executor, 'about') or nil end
end

local on_time = {}

-- Whether a step must go on waiting for an effect: another step is sending it, or a restore holds it.
local function is_busy(effect)
  local intent = cjson.decode(call('GET', 'duly:effect:' .. effect) or '{}')
  if intent.result then return false end
  return held_since_restore() or intent.token and holds_claim(load_entry(intent.entry), intent.executor, intent.attempt)
end

function on_time.timer(step)
  if step.node == START then starters.start(step) else make_ready(step) end
end

function on_time.rewind(step)
  step.state = 'failed'
  enter(step.run, '0', get(step.run, 'input'), step.run.input_generation)
end

function on_time.sleep(step)
  finish(step, step.input)
end

function on_time.event(step)
  if step.node.default then return finish(step, step.node.default) end
  fail(step, make_error('builtins', 'TimeoutError', 'The event ' .. step.event .. ' did not come in time'))
end

function on_time.person(step)
  abandon(step, 'nobody answered in time')
  stop_scope(step, 'cancelled', 'its approval expired')
end

function on_time.child(step)
  take_child_result(step, load_run(step.child))
end

local function fire(entry)
  local kind, name = string.match(entry, '^(%S+) (.*)$')
  if kind == 'semaphore' then
    call('ZREMRANGEBYSCORE', 'duly:semaphore:' .. name, '-inf', now)
    set_rate_timer(name)
    return grant_waiters(name)
  end
  if kind == 'event' then return wake_listeners(name) end
  if kind == 'run' then return advance_ending(load_run(name)) end
  local step = load_entry(entry)
  local wait = step and step.wait
  if not wait then return end
  if step.awaits and is_busy(step.awaits) then return set_timer(entry, now + 250) end
  step.awaits = nil
  unpark(step)
  if is_live(step) then on_time[wait](step) else abandon(step) end
  advance_ending(step.run)
end

for _, entry in ipairs(call('ZRANGEBYSCORE', TIMERS, '-inf', now, 'LIMIT', 0, 250)) do
  if work_left <= 0 then break end
  work_left = work_left - 1
  local due = tonumber(call('ZSCORE', TIMERS, entry)) -- an earlier timer may have moved this one
  if due and due <= now then
    call('ZREM', TIMERS, entry)
    -- Every worker's heartbeat comes through here, so one damaged record must not end it.
    -- The runs behind a semaphore's or an event's timer are left to repair.lua.
    if string.find(entry, '^semaphore ') or string.find(entry, '^event ') then
      pcall(fire, entry)
    else
      isolated(run_in(entry), fire, entry)
    end
  end
end

check_pinned_queues(gap > 3 * request.heartbeat)
if work_left > 0 then
  drain(LEDGER_QUEUE, 100, function(entry) return take_ready(load_entry(entry), LEDGER_QUEUE, 100) or true end)
end

flush_ready_queues()
if request.busy_with then promote_starved_step() end
local first = call('ZRANGE', TIMERS, 0, 0, 'WITHSCORES')
local next = call('EXISTS', 'duly:ready:' .. LEDGER_QUEUE) == 1 and 0 or first[2] and first[2] - now
local repair = call('EXISTS', OPEN) == 1 and math.abs(now - (call('HGET', META, 'repaired') or 0)) >= 1000
if repair then call('HSET', META, 'repaired', now) end
backlog.on_sweep()
local cancelling = call('SMEMBERS', CANCELLING)
return write_and_reply({
  gone = gone, silent = silent, others = others,
  cancelling = cancelling, next = next, repair = repair, urgent = passed_over(),
})
