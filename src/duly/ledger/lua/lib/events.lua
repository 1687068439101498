-- Events, for `wait_for`. One that nobody waits for is kept for the next step that does.
-- The latest is also kept for runs that were under way when it came, once for each frame, so that
-- no turn of a loop hears it again.

local function hear(step, event)
  put(step.run, 'heard:' .. event.id, '/' .. step.prefix)
  finish(step, event.payload)
end

-- Return the oldest event that nobody has taken, once those that have expired are dropped.
-- They expire in order, so the first that has not is found by halving, however many there are.
local function oldest_early(name)
  local line = 'duly:early:' .. name
  local function at(place) return cjson.decode(call('LINDEX', line, place) or 'false') end
  local event = at(0)
  if not event or event.expires > now then return event end
  local expired, kept = 0, call('LLEN', line)
  while kept - expired > 1 do
    local middle = math.floor((expired + kept) / 2)
    if at(middle).expires > now then kept = middle else expired = middle end
  end
  call('LTRIM', line, kept, -1)
  return at(0)
end

local function listen(step, name, timeout)
  local run, early = step.run, oldest_early(name)
  if early then
    call('LPOP', 'duly:early:' .. name)
    return hear(step, early)
  end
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

-- Give each event that is on its way to the steps that were waiting when it came.
local function deliver(name)
  local listeners, sending = 'duly:listeners:' .. name, 'duly:sending:' .. name
  local event
  while budget > 0 do
    event = event or cjson.decode(call('LINDEX', sending, 0) or 'false')
    if not event then return end
    local entry = call('ZRANGEBYSCORE', listeners, '-inf', event.id, 'LIMIT', 0, 1)[1]
    local step = entry and load_entry(entry)
    budget = budget - 3
    if entry then call('ZREM', listeners, entry) else event = not call('LPOP', sending) end
    if step and step.line == listeners and live(step) then
      unpark(step)
      hear(step, event)
    end
  end
  set_timer('event ' .. name, now)
end
