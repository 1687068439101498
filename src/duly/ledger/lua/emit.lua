-- Record an event, and wake the steps that wait for it.
--
-- request: event (its name), payload, keep (milliseconds)
--          token  made by the caller, so that a resent request does nothing
-- reply:   woken, a count

local receipt = 'duly:receipt:' .. request.token
local woken = call('GET', receipt)
if not woken then
  local event = cjson.encode({ id = ticket(), at = now, payload = request.payload })
  call('SET', 'duly:event:' .. request.event, event, 'PX', request.keep)
  woken = deliver(request.event)
  if woken == 0 then
    call('RPUSH', 'duly:early:' .. request.event, event)
    call('PEXPIRE', 'duly:early:' .. request.event, request.keep)
  end
  call('SET', receipt, woken, 'EX', 600)
end
return conclude({ woken = tonumber(woken) })
