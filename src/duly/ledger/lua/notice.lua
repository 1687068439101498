-- Post a notice to the inbox, or clear one.
--
-- request: key, and notice unless it is to be cleared
--          recovery  an alert that says that its cause is over
-- reply:   NoticeReply

if request.notice then return cjson.encode({ changed = notify(request.key, request.notice) }) end
local cleared, recovery = clear_notice(request.key), request.recovery
if recovery then
  journal({ event = recovery.kind, name = recovery.name, text = recovery.text })
  call_back('alert', recovery)
end
return cjson.encode({ changed = cleared })
