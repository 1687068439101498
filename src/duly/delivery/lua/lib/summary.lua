-- Count how jobs' runs end, while there is a daily summary to count them for. See ../../summary.py.
on('run_ended', function(run)
  if not run.job or call('EXISTS', 'duly:summary') == 0 then return end
  local outcome = run.missed and 'missed' or run.state
  if outcome == 'skipped' and not run.started then return end -- it was paused, or overlapped
  call('HINCRBY', 'duly:summary', outcome .. ' ' .. run.name, run.slots or 1)
end)

on('job_renamed', function(rename)
  for _, outcome in ipairs({ 'succeeded', 'failed', 'skipped', 'cancelled', 'missed' }) do
    rename.counter('duly:summary', outcome .. ' ' .. rename.old, outcome .. ' ' .. rename.new)
  end
end)
