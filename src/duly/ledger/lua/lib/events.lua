-- Events, for `wait_for`. One that nobody waits for is kept for the next step that does.
-- The latest is also kept for runs that were under way when it came, once for each frame, so that
-- no turn of a loop hears it again.

local function hear(step, event)
  put(step.run, 'heard:' .. event.id, '/' .. step.prefix)
  finish(step, event.payload)
end

local function listen(step, name, timeout)
  local run = step.run
  local early = call('LPOP', 'duly:early:' .. name)
  if early then return hear(step, cjson.decode(early)) end
  local latest = call('GET', 'duly:event:' .. name)
  local event = latest and cjson.decode(latest)
  if event and event.at >= run.created then
    local heard = get(run, 'heard:' .. event.id)
    if not heard or heard == '/' .. step.prefix then return hear(step, event) end
  end
  park(step, 'event', 'waiting for the event ' .. name, timeout and now + timeout)
  step.line, step.event = 'duly:listeners:' .. name, name
  call('ZADD', step.line, ticket(), step.entry)
end

-- Give a name's latest event to the steps that were waiting when it came.
local function deliver(name)
  local key, latest = 'duly:listeners:' .. name, call('GET', 'duly:event:' .. name)
  local event, count = latest and cjson.decode(latest), 0
  while event do
    local entry = call('ZRANGEBYSCORE', key, '-inf', event.id, 'LIMIT', 0, 1)[1]
    if not entry then break end
    if budget <= 0 then
      set_timer('event ' .. name, now)
      return count + 1
    end
    budget = budget - 3
    call('ZREM', key, entry)
    local step = load_entry(entry)
    if step and step.line == key and live(step) then
      unpark(step)
      hear(step, event)
      count = count + 1
    end
  end
  return count
end
