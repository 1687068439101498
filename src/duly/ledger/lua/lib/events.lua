-- Events, for `wait_for`. An event that nobody waits for is kept for the next step that does.
--
-- The latest event of each name is also kept, for runs that had started when it came. Such a run takes
-- it in only one frame, so that the next turn of a loop waits for a new event.
--
-- exports: listen, wake_listeners, emit, give_back

local function consume_event(step, name, event, is_sole)
  step.event, step.heard = name, { id = event.id, at = event.at, expires = event.expires, sole = is_sole or nil }
  put(step.run, 'heard:' .. event.id, '/' .. step.prefix)
  finish(step, event.payload)
end

-- Return the oldest event that nobody has taken, once those that have expired are dropped.
-- They expire in order, so the first that has not is found by halving, however many there are.
local function oldest_early(name)
  local key = 'duly:early:' .. name
  local function at(place) return cjson.decode(call('LINDEX', key, place) or 'false') end
  local event = at(0)
  if not event or event.expires > now then return event end
  local expired, kept = 0, call('LLEN', key)
  while kept - expired > 1 do
    local middle = math.floor((expired + kept) / 2)
    if at(middle).expires > now then kept = middle else expired = middle end
  end
  call('LTRIM', key, kept, -1)
  return at(0)
end

local function listen(step, name, timeout)
  local run, early = step.run, oldest_early(name)
  if early then
    call('LPOP', 'duly:early:' .. name)
    return consume_event(step, name, early, true)
  end
  local latest = call('GET', 'duly:event:' .. name)
  local event = latest and cjson.decode(latest)
  if event and event.at >= run.created then
    local heard = get(run, 'heard:' .. event.id)
    if not heard or heard == '' or heard == '/' .. step.prefix then return consume_event(step, name, event) end
  end
  park(step, 'event', 'waiting for the event ' .. name, timeout and now + timeout)
  step.wait_list, step.event = 'duly:listeners:' .. name, name
  call('ZADD', step.wait_list, next_sequence(), step.entry)
end

-- Keep an event for the next step that asks. One that was given back is older than the others, and goes first.
local function keep_early(name, event, command)
  local key = 'duly:early:' .. name
  oldest_early(name)
  call(command, key, cjson.encode({ id = event.id, at = event.at, expires = event.expires, payload = event.payload }))
  if call('PTTL', key) < event.expires - now then call('PEXPIRE', key, math.max(1, event.expires - now)) end
end

-- An event has gone unused. It is for the steps that wait now, or else for the next that asks.
local function pass_on(name, event)
  if call('EXISTS', 'duly:listeners:' .. name) == 0 then return keep_early(name, event, 'LPUSH') end
  event.id = next_sequence()
  call('RPUSH', 'duly:sending:' .. name, cjson.encode(event))
  set_timer('event ' .. name, now)
end

-- Undo the taking of an event, for a step that has lost a race. One that woke others too has been used.
local function give_back(step)
  local event = step.heard
  event.payload, step.heard, step.output = step.output, nil, nil
  put(step.run, 'heard:' .. event.id, '')
  abandon(step, 'it has given back the event ' .. step.event)
  if event.sole then pass_on(step.event, event) end
end

-- Give each event that is on its way to the steps that were waiting when it came.
local function wake_listeners(name)
  local listeners, sending = 'duly:listeners:' .. name, 'duly:sending:' .. name
  local event
  while work_left > 0 do
    event = event or cjson.decode(call('LINDEX', sending, 0) or 'false')
    if not event then return end
    local found = call('ZRANGEBYSCORE', listeners, '-inf', event.id, 'LIMIT', 0, 2)
    local step = found[1] and load_entry(found[1])
    work_left = work_left - 3
    if found[1] then
      call('ZREM', listeners, found[1])
    else
      call('LPOP', sending)
      -- All who waited for it may have been cancelled while it was on its way.
      if not event.taken then pass_on(name, event) end
      event = nil
    end
    if step and step.wait_list == listeners and is_live(step) then
      local is_sole = not event.taken and not found[2]
      if not event.taken then
        event.taken = true
        call('LSET', sending, 0, cjson.encode(event))
      end
      unpark(step)
      consume_event(step, name, event, is_sole)
    end
  end
  set_timer('event ' .. name, now)
end

-- Record an event for `wait_for`. Return how many steps were waiting for it.
local function emit(name, payload, keep)
  local event = { id = next_sequence(), at = now, expires = now + keep, payload = payload }
  local text, ahead = cjson.encode(event), call('LINDEX', 'duly:sending:' .. name, -1)
  call('SET', 'duly:event:' .. name, text, 'PX', keep)
  -- Listeners that came before an earlier event, which is still being handed out, belong to that event.
  local woken = call('ZCOUNT', 'duly:listeners:' .. name, ahead and cjson.decode(ahead).id or 0, '+inf')
  if woken > 0 then
    call('RPUSH', 'duly:sending:' .. name, text)
    wake_listeners(name)
  else
    keep_early(name, event, 'RPUSH')
  end
  return woken
end
