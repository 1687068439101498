-- Replace an ended run's hash by what is left of it, and delete its log.
--
-- request: run, generation (the one that the caller saw), fields, graph (that its new record names)
-- reply:   ForgetReply

local run = load_run(request.run)
if not run or not run.ended or (run.generation or 0) ~= request.generation then
  return cjson.encode({ forgotten = false })
end
use_graph(request.graph, 1)
if run.graph then use_graph(run.graph, -1) end
call('UNLINK', run.key, 'duly:log:' .. run.id)
for name, value in pairs(request.fields) do call('HSET', run.key, name, value) end
mark_unsaved(run.id)
return cjson.encode({ forgotten = true })
