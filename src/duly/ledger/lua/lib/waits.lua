-- A parked step waits without holding a worker. Its `wait` says what will move it again.

local earliest_timer -- the earliest timer that this script set

local function set_timer(entry, due)
  call('ZADD', TIMERS, due, entry)
  earliest_timer = math.min(earliest_timer or due, due)
end

local function park(step, wait, reason, due)
  step.state, step.wait, step.reason, step.due = 'waiting', wait, reason, due
  add_to(step.run, 'parked', 1)
  call('SADD', 'duly:parked:' .. step.run.id, step.entry)
  if due then set_timer(step.entry, due) end
  step.since = due and due ~= step.node.at and due ~= step.run.due and now or nil
  if wait == 'person' then
    local run = step.run
    step.decision = nil -- that was the answer to an earlier question
    call('ZADD', INBOX, now, step.entry)
    add_to(run, 'asking', 1)
    if run.asking == 1 and not (run.shadow or run.sample) then -- once, and not for each item of a list
      call_back('alert', { kind = 'question', name = run.name, run = run.id, address = step.address, text = reason })
    end
  end
  save(step)
end

local function unpark(step)
  if step.due then call('ZREM', TIMERS, step.entry) end
  if step.wait == 'person' then
    call('ZREM', INBOX, step.entry)
    add_to(step.run, 'asking', -1)
  end
  if step.wait_list then call('ZREM', step.wait_list, step.entry) end
  if step.wait == 'semaphore' and call('EXISTS', step.wait_list) == 0 then call('DEL', 'duly:places:' .. step.wait_list) end
  step.state, step.wait, step.reason, step.due, step.since, step.wait_list = 'queued', nil, nil, nil, nil, nil
  add_to(step.run, 'parked', -1)
  call('SREM', 'duly:parked:' .. step.run.id, step.entry)
  save(step)
end

local SNOOZED = 'duly:snoozed'

-- Wake the steps whose snooze is `wakeable`, as when a provider has recovered. Any beyond a thousand keep their timers.
local function wake_snoozed()
  for _, entry in ipairs(call('ZRANGE', SNOOZED, 0, 999)) do set_timer(entry, now) end
end
