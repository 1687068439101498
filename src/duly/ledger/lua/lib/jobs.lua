-- What the end of a job's run sets off: its failure policy's last word, and the jobs `after` it.

local function is_paused(name, in_file)
  return in_file or call('SISMEMBER', 'duly:paused', name) == 1
end

local function start_followers(run)
  -- A follower's id takes on the slot or the id that started it all, so it too is recorded once.
  local own = run.name .. '@'
  local origin = string.sub(run.id, 1, #own) == own and string.sub(run.id, #own + 1) or run.id
  for _, spec in ipairs(get_table(run, 'followers') or {}) do
    spec.id, spec.slot, spec.input = spec.name .. '@' .. origin, run.slot, lend(run, run.output)
    spec.after = run.id
    if not load_run(spec.id) then
      local follower = record_run(spec)
      if is_paused(spec.name, spec.job.paused) then
        stop(follower, 'skipped', 'the job is paused')
      else
        begin(follower)
      end
    end
  end
end

function job_ended(run)
  local policy = run.job.on_failure
  if run.state == 'succeeded' then
    if policy then clear_notice('failing:' .. run.name) end
    start_followers(run)
  elseif run.state == 'failed' and policy and policy['then'] == 'review' then
    local text = 'the run failed, and waits for review'
    notify('review:' .. run.id, { kind = 'review', name = run.name, run = run.id, text = text })
  elseif run.state == 'failed' and policy and policy['then'] == 'alert' then
    local tries = (run.failed and load_step(run, run.failed) or {}).tries or 1
    local text = 'critical: it failed after ' .. tries .. (tries > 1 and ' tries' or ' try')
    notify('failing:' .. run.name, { kind = 'alert', name = run.name, run = run.id, text = text })
  end
end
