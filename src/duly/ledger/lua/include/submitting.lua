-- Record a run for a caller, and make its first steps ready. `spec` is a RunSpec. Return a SubmitReply.

local function submit(spec)
  if load_run(spec.id) then return { outcome = 'exists' } end
  local digest = spec.named and call('GET', 'duly:id:' .. spec.id)
  if digest then return { outcome = 'archived', digest = digest } end
  if not has_graph(spec.graph) then return { outcome = 'no graph' } end
  local caller = spec.caller and load_run(spec.caller)
  if caller and inherit(spec, caller) > 50 then return { outcome = 'too many tags' } end
  spec.caller = nil
  start_run(record_run(spec))
  return { outcome = 'created' }
end
