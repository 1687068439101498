-- Events, for `wait_for`. An event that nobody waits for is kept for the next step that does.
--
-- The latest event of each name is also kept, for runs that had started when it came. Such a run takes
-- it in only one frame, so that the next turn of a loop waits for a new event.
--
-- exports: listen, wake_listeners, emit

local function consume_event(step, event)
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
    return consume_event(step, early)
  end
  local latest = call('GET', 'duly:event:' .. name)
  local event = latest and cjson.decode(latest)
  if event and event.at >= run.created then
    local heard = get(run, 'heard:' .. event.id)
    if not heard or heard == '/' .. step.prefix then return consume_event(step, event) end
  end
  park(step, 'event', 'waiting for the event ' .. name, timeout and now + timeout)
  step.wait_list, step.event = 'duly:listeners:' .. name, name
  call('ZADD', step.wait_list, next_sequence(), step.entry)
end

-- Give each event that is on its way to the steps that were waiting when it came.
local function wake_listeners(name)
  local listeners, sending = 'duly:listeners:' .. name, 'duly:sending:' .. name
  local event
  while work_left > 0 do
    event = event or cjson.decode(call('LINDEX', sending, 0) or 'false')
    if not event then return end
    local entry = call('ZRANGEBYSCORE', listeners, '-inf', event.id, 'LIMIT', 0, 1)[1]
    local step = entry and load_entry(entry)
    work_left = work_left - 3
    if entry then call('ZREM', listeners, entry) else event = not call('LPOP', sending) end
    if step and step.wait_list == listeners and is_live(step) then
      unpark(step)
      consume_event(step, event)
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
    oldest_early(name)
    call('RPUSH', 'duly:early:' .. name, text)
    call('PEXPIRE', 'duly:early:' .. name, keep)
  end
  return woken
end
