-- A channel's outbox is a queue of the steps that have a message for it. Only the first may send.

local UNSERVED = 300000 -- a step that no worker has taken for so long holds up nobody

local function wake(step)
  if step.claimed then
    step.woken = true -- it may be about to snooze
    save(step)
  elseif step.wait == 'timer' then
    unpark(step)
    make_ready(step)
  end
end

-- Return the outbox's first step, once those that will never send are dropped, and whether any were.
local function first_in(channel)
  local outbox, dropped = 'duly:outbox:' .. channel, false
  while work_left > 0 do
    local entry = call('ZRANGE', outbox, 0, 0)[1]
    if not entry then return call('SREM', 'duly:outboxes', channel) and nil end
    local step = load_entry(entry)
    local waits = step and (step.wait == 'timer' or step.enqueued and now - step.queued < UNSERVED)
    if step and is_live(step) and (step.claimed or waits) then return step, dropped end
    call('ZREM', outbox, entry)
    work_left, dropped = work_left - 3, true
  end
end
