-- Store a value that a running step has computed, if the step is still its executor's.
--
-- request: executor, entry, attempt, field, value
-- reply:   FencedReply

local step = load_entry(request.entry)
if not holds_claim(step, request.executor, request.attempt) then return cjson.encode({ stale = true }) end
call('HSET', step.run.key, request.field, request.value)
return cjson.encode({})
