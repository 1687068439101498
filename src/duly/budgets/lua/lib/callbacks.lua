-- What budgets do when a run or a job changes.

on('run_reopened', function(run) run.capped = nil end)

-- A cap's alert follows its job to a new name. The ledger has moved the accounts.
on('job_renamed', function(rename)
  for _, period in ipairs({ 'run', 'day', 'week', 'month' }) do
    for _, unit in ipairs({ 'usd', 'unpriced' }) do rename.notice('budget:', ':' .. period .. ':' .. unit) end
  end
end)
