-- A channel's outbox is a line of the steps that have a message for it. Only the first may send.

local UNSERVED = 300000 -- a step that no worker has taken for so long holds up nobody

local function wake(step)
  if step.held then
    step.woken = true -- it may have looked already, and be about to wait
    save(step)
  elseif step.wait == 'timer' then
    unpark(step)
    ready(step)
  end
end

-- Return the first step in line, once those that will never send are dropped, and whether any were.
local function first_in(channel)
  local line, dropped = 'duly:outbox:' .. channel, false
  while budget > 0 do
    local entry = call('ZRANGE', line, 0, 0)[1]
    if not entry then return call('SREM', 'duly:outboxes', channel) and nil end
    local step = load_entry(entry)
    local waits = step and (step.wait == 'timer' or step.listed and now - step.queued < UNSERVED)
    if step and live(step) and (step.held or waits) then return step, dropped end
    call('ZREM', line, entry)
    budget, dropped = budget - 3, true
  end
end
