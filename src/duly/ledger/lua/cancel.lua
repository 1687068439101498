-- Cancel a run. Its waits end here, and workers learn of it from their next sweep.
-- A run that is failing still fails, but the steps that it waits for are stopped.
--
-- request: run, reason
--          token  made by the caller, so that a resent request gets the first answer
-- reply:   cancelled = false if there was nothing left to stop

local run = load_run(request.run)
if not run then return cjson.encode({ cancelled = false }) end -- it is in the archive
if run.ended and not run.running then return cjson.encode({ cancelled = run.cancel == request.token }) end
run.cancel, run.again = request.token, nil
put(run, 'run', run)
if run.running then call('SADD', CANCELLING, run.id) end
stop(run, 'cancelled', request.reason)
return conclude({ cancelled = true })
