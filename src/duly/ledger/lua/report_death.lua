-- An executor is known to be dead: free what it held at once, long lease or not.
--
-- request: executor
--          commits  outcomes on the steps that it was seen running
--          cause    why its other claims were interrupted; without one, they were never started
--          charged  whether that counts as a crash of theirs

apply(request.executor, request.commits)
reclaim(request.executor, function(step)
  if request.cause then interrupt(step, request.cause, request.charged) else give_back(step) end
end)
deregister(request.executor)
return conclude({})
