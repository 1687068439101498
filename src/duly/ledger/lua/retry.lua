-- Start an ended run again. Finished steps give their recorded outputs.
--
-- request: run
--          generation  the one that the caller saw, so that a resent request does nothing
--          redo        {name or address: true} for steps that run anew, and with them all that follows
--          graph       to go on with, if the run's definition has been mended. It has the same shape
-- reply:   RetryReply

local run = load_run(request.run)
if not run then return cjson.encode({ outcome = 'busy' }) end -- it has just been archived
if (run.generation or 0) > request.generation then return cjson.encode({ outcome = 'retried' }) end
if not run.ended or run.running or run.parked or run.granted then return cjson.encode({ outcome = 'busy' }) end
if run.chord and not batches.reopen_parts(run) then return cjson.encode({ outcome = 'chord_ended' }) end
if request.graph then
  use_graph(request.graph, 1)
  use_graph(run.graph, -1)
  run.graph = request.graph
end
local redo = request.redo
if run.rewind and (run.host_lost or not redo and retries.must_rewind(run)) then
  redo = redo or {}
  redo[run.rewind.to] = true
end
if outdated_state(run) then redo = unstage_state(run, redo or {}) end
reopen(run, redo)
return write_and_reply({ outcome = 'retried' })
