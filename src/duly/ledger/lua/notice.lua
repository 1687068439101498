-- Post a notice to the inbox, or clear one.
--
-- request: key, and notice unless it is to be cleared
-- reply:   changed, whether the inbox has gained or lost an item

if request.notice then return cjson.encode({ changed = notify(request.key, request.notice) }) end
return cjson.encode({ changed = clear_notice(request.key) })
