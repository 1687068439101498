-- Every worker's heartbeat: renew its leases, end those that have run out, and fire due timers.
--
-- request: renew (executors); in milliseconds: beat, lease (of executors that name none), and how
--          much longer that is for steps that must never run twice at once
-- reply:   gone        those of its executors that were given up for dead
--          silent      {executor: about} for any that have missed a beat, for their host to look at
--          cancelling  runs whose running steps are to be stopped
--          repair      whether it is this worker's turn to call repair.lua
--          next        milliseconds until the ledger has more to do, if it has any

-- When nobody has renewed, the fault is not the workers': the server was down or the host asleep.
local gap = now - (tonumber(call('HGET', META, 'heartbeat')) or now)
call('HSET', META, 'heartbeat', now)
-- A clock that was set back, or a new primary's, must not keep a dead worker's lease in the future.
if gap > 3 * request.beat or gap < 0 then
  local shift = gap < 0 and gap or gap - 3 * request.beat
  local leases = call('ZRANGE', LEASES, 0, -1, 'WITHSCORES')
  for index = 1, #leases, 2 do
    call('ZADD', LEASES, math.min(now, leases[index + 1] + shift), leases[index])
  end
end

local gone, silent = {}, {}
for _, executor in ipairs(request.renew) do
  if call('ZSCORE', LEASES, executor) then
    call('ZADD', LEASES, now, executor)
  else
    gone[#gone + 1] = executor
  end
end

local late = call('ZRANGEBYSCORE', LEASES, '-inf', now - 2 * request.beat, 'WITHSCORES')
for index = 1, #late, 2 do
  local executor, silence = late[index], now - late[index + 1]
  local about, own = unpack(call('HMGET', 'duly:executor:' .. executor, 'about', 'lease'))
  local lease = tonumber(own) or request.lease
  silent[executor] = about or nil
  if silence >= lease and budget > 0 then
    local spared = reclaim(executor, function(step)
      budget = budget - 1
      interrupt(step, 'its worker stopped answering', true)
    end, silence < lease + request.longer and guarded)
    if not spared then deregister(executor) end
  end
end

local on_time = {}

-- Whether an effect cannot be asked about yet: another step is sending it, or a restore holds it.
local function is_busy(effect)
  local intent = cjson.decode(call('GET', 'duly:effect:' .. effect) or '{}')
  if intent.result then return false end
  return on_hold() or intent.token and holds(load_entry(intent.entry), intent.executor, intent.attempt)
end

function on_time.timer(step)
  if step.node == START then starters.start(step) else ready(step) end
end

function on_time.rewind(step)
  step.state = 'failed'
  enter(step.run, '0', get(step.run, 'input'), step.run.era)
end

function on_time.sleep(step)
  finish(step, step.input)
end

function on_time.event(step)
  if step.node.default then return finish(step, step.node.default) end
  fail(step, fault('builtins', 'TimeoutError', 'The event ' .. step.event .. ' did not come in time'))
end

function on_time.person(step)
  abandon(step, 'nobody answered in time')
  halt(step, 'cancelled', 'its approval expired')
end

function on_time.child(step)
  hear_child(step, load_run(step.child))
end

local function fire(entry)
  local kind, name = string.match(entry, '^(%S+) (.*)$')
  if kind == 'gate' then
    call('ZREMRANGEBYSCORE', 'duly:gate:' .. name, '-inf', now)
    watch_rate(name)
    return serve_line(name)
  end
  if kind == 'event' then return deliver(name) end
  if kind == 'run' then return review(load_run(name)) end
  local step = load_entry(entry)
  local wait = step and step.wait
  if not wait then return end
  if step.awaits and is_busy(step.awaits) then return set_timer(entry, now + 250) end
  step.awaits = nil
  unpark(step)
  if live(step) then on_time[wait](step) else abandon(step) end
  review(step.run)
end

for _, entry in ipairs(call('ZRANGEBYSCORE', TIMERS, '-inf', now, 'LIMIT', 0, 250)) do
  if budget <= 0 then break end
  budget = budget - 1
  local due = tonumber(call('ZSCORE', TIMERS, entry)) -- an earlier timer may have moved this one
  if due and due <= now then
    call('ZREM', TIMERS, entry)
    -- Every worker's heartbeat comes through here, so one damaged record must not end it.
    -- The runs behind a gate's or an event's timer are left to repair.lua.
    if string.find(entry, '^gate ') or string.find(entry, '^event ') then
      pcall(fire, entry)
    else
      isolated(run_in(entry), fire, entry)
    end
  end
end

look_for_hosts(gap > 3 * request.beat)
if budget > 0 then
  drain(OWN_LANE, 100, function(entry) return take(load_entry(entry), OWN_LANE, 100) or true end)
end

enqueue()
local first = call('ZRANGE', TIMERS, 0, 0, 'WITHSCORES')
local next = call('EXISTS', 'duly:lane:' .. OWN_LANE) == 1 and 0 or first[2] and first[2] - now
local repair = call('EXISTS', OPEN) == 1 and math.abs(now - (call('HGET', META, 'repaired') or 0)) >= 1000
if repair then call('HSET', META, 'repaired', now) end
local cancelling = call('SMEMBERS', CANCELLING)
return conclude({ gone = gone, silent = silent, cancelling = cancelling, next = next, repair = repair })
