-- Start an ended run again. Finished steps give their recorded outputs.
--
-- request: run
--          generation  the one that the caller saw, so that a resent request does nothing
--          redo        {name: true} for steps that run anew, and with them all that follows
-- reply:   outcome = "retried" or "busy"

local run = load_run(request.run)
if (run.generation or 0) > request.generation then return cjson.encode({ outcome = 'retried' }) end
if not run.ended or run.running or run.parked or run.granted then return cjson.encode({ outcome = 'busy' }) end
reopen(run, request.redo)
return conclude({ outcome = 'retried' })
