-- Once a run's work is over, take it out of its job's backlog of events.
-- If it was a poll and has failed, mark it so, which lets a later poll or the hook take its events.
local function settle_events(run)
  if run.events and call('SREM', 'duly:backlog:' .. run.name, run.id) == 1 and run.gathered then
    local left = call('HINCRBY', 'duly:backlogs', run.name, -run.gathered)
    if left <= 0 then call('HDEL', 'duly:backlogs', run.name) end
  end
  if not run.polled then return end
  local replaced = run.state == 'cancelled' and string.match(run.reason or '', '^overlap')
  if (run.state == 'failed' or replaced) and not run.worked then
    call('SET', 'duly:unpolled:' .. run.id, 1, 'PX', run.polled)
  else
    call('DEL', 'duly:unpolled:' .. run.id)
  end
end

on('work_done', function(run)
  if run.worked then settle_events(run) end
end)

on('run_ended', function(run)
  if run.job and not run.worked then settle_events(run) end
end)

on('job_renamed', function(rename)
  local old, new = 'duly:backlog:' .. rename.old, 'duly:backlog:' .. rename.new
  call('SUNIONSTORE', new, new, old)
  call('UNLINK', old)
  rename.counter('duly:backlogs')
  rename.notice('listing:')
end)
