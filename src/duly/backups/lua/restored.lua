-- Mark open runs as having come from a backup, so that their steps wait while the hold lasts.
--
-- request: runs, and spend: {run: its account}, for those that have spent more since

for _, id in ipairs(request.runs) do
  local run = load_run(id)
  run.restored, run.spend = true, request.spend[id] or run.spend
  put(run, 'run', run)
end
return write_and_reply({})
