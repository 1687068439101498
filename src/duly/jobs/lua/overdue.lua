-- Open an incident for each job that has been judged overdue. Any number of processes may do so at once.
--
-- request: jobs  each an Overdue

for _, found in ipairs(request.jobs) do
  local health = load_health(found.name)
  -- If it has done its work since it was judged, the judgement is out of date.
  if (health.done or 0) == found.done and (not found.output or health.output == found.output) then
    found.state = 'overdue'
    -- An alert that gives the error has said all that the failure which may follow would.
    local severity = found.has_error and SEVERITY.failing or nil
    raise_incident(found.name, health, found.kind, found, found.job, severity).busy = found.busy or nil
    save_health(found.name, health)
  end
end
return write_and_reply({})
