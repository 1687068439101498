-- Record what the jobs' definitions say about their health, and forget the jobs that are gone.
--
-- request: jobs  each with name, and either remove = true or the fields of a Watched

for _, given in ipairs(request.jobs) do
  local name, known = given.name, call('HEXISTS', HEALTH, given.name) == 1
  local health = load_health(name)
  if given.lacks and known and not (health.lacks or given.paused) and given.repeats then
    raise_incident(name, health, 'off', { state = 'off', text = 'it no longer fires. ' .. given.lacks }, given.job or {})
  elseif not (given.lacks or given.remove) then
    close_incident(name, health, 'off', 'it is on again', given.job or {})
    clear_notice('off:' .. name) -- format 1 had only the notice
  end
  -- Silence counts from when output was first expected.
  if given.expect and not health.expect then health.output = now end
  for kind in pairs(health.incidents) do
    if given.remove or (kind == 'output' and given.expect ~= health.expect) then
      health.incidents[kind] = nil
      clear_notice(kind .. ':' .. name)
    end
  end
  if given.remove then clear_notice('review:' .. name) end
  for _, field in ipairs({ 'expect', 'paused', 'lacks', 'repeats', 'job' }) do health[field] = given[field] end
  save_health(name, not given.remove and health or nil)
end
return cjson.encode({})
