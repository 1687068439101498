-- Cancel a run. Its waits end here, and workers learn of it from their next sweep.
--
-- request: run, reason
-- reply:   outcome = "cancelled", "ended" or "unknown"

local run = load_run(request.run)
if not run then return cjson.encode({ outcome = 'unknown' }) end
local ours = not run.ending or (run.ending == 'cancelled' and not run.ended)
if run.ended and run.running then call('SADD', CANCELLING, run.id) end -- a failed run's stragglers
stop(run, 'cancelled', request.reason)
return conclude({ outcome = (ours or run.reason == request.reason) and 'cancelled' or 'ended' })
