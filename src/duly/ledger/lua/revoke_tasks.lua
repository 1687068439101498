-- Revoke tasks of a durable app. An id is remembered, since its message or its retry may be yet to come.
--
-- request: tasks      their ids
--          reason
--          terminate  whether to stop those that are running
--          keep       for how many milliseconds to remember the ids, if at all

local function revoke(run)
  if not run or not run.delivery_tag or run.ending or (run.running and not request.terminate) then return end
  put(run, 'run', run)
  stop_run(run, 'cancelled', run.running and 'terminated' or request.reason)
end

for _, task_id in ipairs(request.tasks) do
  if request.keep then call('SET', 'duly:revoked:' .. task_id, 1, 'PX', request.keep) end
  revoke(load_run(task_id))
  for _, id in ipairs(call('SMEMBERS', 'duly:same:' .. task_id)) do revoke(load_run(id)) end
end
return write_and_reply({})
