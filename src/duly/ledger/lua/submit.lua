-- Record a run, and make its first steps ready.
--
-- request: run     a RunSpec
--          caller  the run whose step is starting it, if one is
-- reply:   SubmitReply
-- memory:  refused when full

if call('HEXISTS', 'duly:run:' .. request.run.id, 'run') == 1 then
  return cjson.encode({ outcome = 'exists' })
end
local digest = request.run.named and call('GET', 'duly:id:' .. request.run.id)
if digest then
  return cjson.encode({ outcome = 'archived', digest = digest })
elseif not has_graph(request.run.graph) then
  return cjson.encode({ outcome = 'no graph' })
end
local caller = request.caller and load_run(request.caller)
if caller and inherit(request.run, caller) > 50 then return cjson.encode({ outcome = 'too many tags' }) end
start_run(record_run(request.run))
return write_and_reply({ outcome = 'created' })
