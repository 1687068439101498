-- Cancel a run. Its waits end here, and workers learn of it from their next sweep.
-- A run that is failing still fails, but the steps that it waits for are stopped.
--
-- request: run, reason
--          token  made by the caller, so that a resent request gets the first answer
--          generation  if given, nothing is done to a run that has been retried since
--          graceful  its running steps may finish
--          skip   to end it as skipped, and only if it has not started
-- reply:   CancelReply

local run = load_run(request.run)
if not run then return cjson.encode({ cancelled = false }) end -- it is only in history
if run.ended and not run.running then return cjson.encode({ cancelled = run.cancel == request.token }) end
if request.generation and request.generation ~= (run.generation or 0) then
  return cjson.encode({ cancelled = false })
end
if request.skip and (run.started or run.ending) then return cjson.encode({ cancelled = false }) end
run.cancel, run.rewinding = request.token, nil
put(run, 'run', run)
if not request.graceful then
  local was_graceful = run.graceful
  run.graceful = nil
  if run.running then call('SADD', CANCELLING, run.id) end
  if was_graceful then -- its child runs were left to finish too
    run.clearing_waits = true
    advance_ending(run)
  end
elseif not run.ending then
  run.graceful = true
end
stop_run(run, request.skip and 'skipped' or 'cancelled', request.reason)
return write_and_reply({ cancelled = true })
