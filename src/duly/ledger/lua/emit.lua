-- Record an event, and wake the steps that wait for it.
--
-- request: event (its name), payload, keep (milliseconds)
--          token  made by the caller, so that a resent request does nothing
-- reply:   woken, a count

local name, receipt = request.event, 'duly:receipt:' .. request.token
local woken = call('GET', receipt)
if not woken then
  local event = { id = ticket(), at = now, expires = now + request.keep, payload = request.payload }
  local text, ahead = cjson.encode(event), call('LINDEX', 'duly:sending:' .. name, -1)
  call('SET', 'duly:event:' .. name, text, 'PX', request.keep)
  -- Listeners up to an event that is still on its way are that one's.
  woken = call('ZCOUNT', 'duly:listeners:' .. name, ahead and cjson.decode(ahead).id or 0, '+inf')
  if woken > 0 then
    call('RPUSH', 'duly:sending:' .. name, text)
    deliver(name)
  else
    oldest_early(name)
    call('RPUSH', 'duly:early:' .. name, text)
    call('PEXPIRE', 'duly:early:' .. name, request.keep)
  end
  call('SET', receipt, woken, 'EX', 600)
end
return conclude({ woken = tonumber(woken) })
