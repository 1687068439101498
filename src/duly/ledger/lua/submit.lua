-- Record a run and make its first steps ready.
--
-- request: run (see record_run)
-- reply:   outcome = "created", "exists" (nothing was changed) or "no graph" (store it and resend)
--          or "archived", with the claim that trim.lua kept of a run whose caller had `named` it

if call('HEXISTS', 'duly:run:' .. request.run.id, 'run') == 1 then
  return cjson.encode({ outcome = 'exists' })
end
local claim = request.run.named and call('GET', 'duly:id:' .. request.run.id)
if claim then
  return cjson.encode({ outcome = 'archived', claim = claim })
elseif not has_graph(request.run.graph) then
  return cjson.encode({ outcome = 'no graph' })
end
begin(record_run(request.run))
return conclude({ outcome = 'created' })
