-- Which ended runs may leave Redis, and be only in history.
--
-- A run reads the values of its children, and a follower those of the run that it came after. So a
-- parent is archived before its children, and a follower before the run that it came after.

local RECALL_MS = 60000 -- time enough to retry a run that was brought back for it

local function is_here(id)
  return call('HEXISTS', 'duly:run:' .. id, 'run') == 1
end

local function may_archive(run)
  if not run.ended or run.running or run.parked or run.granted or run.clearing_waits then return false end
  if run.recalled and run.recalled > now - RECALL_MS then return false end
  if run.parent and is_here(string.match(run.parent, '^%S+ (.*)$')) then return false end
  if not run.job then return true end
  if call('ZSCORE', NOTICE_RUNS .. 'review:' .. run.name, run.id) then return false end
  -- If that one is being retried, this record is what keeps its follower from running again.
  local before = run.after and load_run(run.after)
  if before and not before.ended then return false end
  for _, spec in ipairs(get_table(run, 'followers') or {}) do
    local follower = load_run(follower_id(run, spec.name)) or load_run(follower_id(run, current_name(spec.name)))
    if follower and follower.after == run.id then return false end
  end
  return true
end
