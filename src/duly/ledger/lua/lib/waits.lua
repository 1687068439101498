-- Waiting: a parked step holds no worker. `wait` says what kind of thing will move it again.

local soonest -- the earliest timer that this script set

-- Leave word for the owner's channels. A scheduler makes a run of it; see alerts.lua.
local function tell(alert)
  if call('RPUSH', 'duly:alerts', cjson.encode(alert)) > 1000 then call('LPOP', 'duly:alerts') end
end

local function set_timer(entry, due)
  call('ZADD', TIMERS, due, entry)
  soonest = math.min(soonest or due, due)
end

local function park(step, wait, reason, due)
  step.state, step.wait, step.reason, step.due = 'waiting', wait, reason, due
  tally(step.run, 'parked', 1)
  call('SADD', 'duly:parked:' .. step.run.id, step.entry)
  if due then set_timer(step.entry, due) end
  if wait == 'person' then
    local run = step.run
    call('ZADD', INBOX, now, step.entry)
    tally(run, 'asking', 1)
    -- Not for each item of a fan, and not of an alert, which could go round for ever.
    if run.asking == 1 and run.name ~= 'duly.alert' and not (run.shadow or run.sample) then
      tell({ kind = 'question', name = run.name, run = run.id, address = step.address, text = reason })
    end
  end
  save(step)
end

local function unpark(step)
  if step.due then call('ZREM', TIMERS, step.entry) end
  if step.wait == 'person' then
    call('ZREM', INBOX, step.entry)
    tally(step.run, 'asking', -1)
  end
  if step.line then call('ZREM', step.line, step.entry) end
  step.state, step.wait, step.reason, step.due, step.line = 'queued', nil, nil, nil, nil
  tally(step.run, 'parked', -1)
  call('SREM', 'duly:parked:' .. step.run.id, step.entry)
  save(step)
end

local HELD_CALLS = 'duly:calls:held'

-- Have the steps that wait for a provider look again now. Any beyond these keep their own times.
local function wake_held_calls()
  for _, entry in ipairs(call('ZRANGE', HELD_CALLS, 0, 999)) do set_timer(entry, now) end
end
