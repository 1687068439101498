-- Record an event, and wake the steps that wait for it.
--
-- request: event (its name), payload, keep (milliseconds)
--          token  made by the caller, so that a resent request does nothing
-- reply:   EmitReply
-- memory:  refused when full

local name, receipt = request.event, 'duly:receipt:' .. request.token
local woken = call('GET', receipt)
if not woken then
  woken = emit(name, request.payload, request.keep)
  call('SET', receipt, woken, 'EX', 600)
end
return write_and_reply({ woken = tonumber(woken) })
