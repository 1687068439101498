-- An executor is known to be dead: free what it held at once, long lease or not.
--
-- request: executor
--          commits  the outcomes of the steps that it was seen running
--          cause    why its other claims were interrupted; without one, they were never started
--          charged  whether that counts as a crash of theirs

apply(request.executor, request.commits)
reclaim(request.executor, function(step)
  if request.cause then interrupt(step, request.cause, request.charged) else unclaim(step) end
end)
deregister(request.executor)
backlog.due, backlog.skips = 0, 0 -- its worker may have been the last
return write_and_reply({})
