-- Store a value that a running step has computed, if the step is still its executor's.
--
-- request: executor, entry, attempt, field, value
-- reply:   stale = true if the step is not

local step = load_entry(request.entry)
if not holds(step, request.executor, request.attempt) then return cjson.encode({ stale = true }) end
call('HSET', step.run.key, request.field, request.value)
return cjson.encode({})
