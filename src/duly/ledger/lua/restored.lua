-- Mark open runs as having come from a backup, so that their steps wait while the hold lasts.
--
-- request: runs

for _, id in ipairs(request.runs) do
  local run = load_run(id)
  run.restored = true
  put(run, 'run', run)
end
return conclude({})
