-- Waiting: a parked step holds no worker. `wait` says what kind of thing will move it again.

local soonest -- the earliest timer that this script set

local function set_timer(entry, due)
  call('ZADD', TIMERS, due, entry)
  soonest = math.min(soonest or due, due)
end

local function park(step, wait, reason, due)
  step.state, step.wait, step.reason, step.due = 'waiting', wait, reason, due
  tally(step.run, 'parked', 1)
  call('SADD', 'duly:parked:' .. step.run.id, step.entry)
  if due then set_timer(step.entry, due) end
  if wait == 'person' then call('ZADD', INBOX, now, step.entry) end
  save(step)
end

local function unpark(step)
  if step.due then call('ZREM', TIMERS, step.entry) end
  if step.wait == 'person' then call('ZREM', INBOX, step.entry) end
  if step.line then call('ZREM', step.line, step.entry) end
  step.state, step.wait, step.reason, step.due, step.line = 'queued', nil, nil, nil, nil
  tally(step.run, 'parked', -1)
  call('SREM', 'duly:parked:' .. step.run.id, step.entry)
  save(step)
end
