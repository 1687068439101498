-- Record an event for `wait_for`. Return how many steps were waiting for it.
local function emit(name, payload, keep)
  local event = { id = ticket(), at = now, expires = now + keep, payload = payload }
  local text, ahead = cjson.encode(event), call('LINDEX', 'duly:sending:' .. name, -1)
  call('SET', 'duly:event:' .. name, text, 'PX', keep)
  -- Listeners up to an event that is still on its way are that one's.
  local woken = call('ZCOUNT', 'duly:listeners:' .. name, ahead and cjson.decode(ahead).id or 0, '+inf')
  if woken > 0 then
    call('RPUSH', 'duly:sending:' .. name, text)
    deliver(name)
  else
    oldest_early(name)
    call('RPUSH', 'duly:early:' .. name, text)
    call('PEXPIRE', 'duly:early:' .. name, keep)
  end
  return woken
end
