-- A job's policies: overlap, failure, alerts, and the jobs that come `after` it.

-- Return true if the run is skipped because the job's last one has not ended.
function jobs.overlaps(run, gate)
  if (gate.overlap ~= 'skip' and gate.overlap ~= 'replace') or is_open(gate, run) then return false end
  if gate.overlap == 'skip' then
    local holder = call('ZRANGE', 'duly:gate:' .. gate.name, 0, 0)[1] or ''
    stop(run, 'skipped', 'overlap: run ' .. string.sub(holder, #'start ' + 1) .. ' had not ended')
    return true
  end
  for _, key in ipairs({ 'duly:line:', 'duly:gate:' }) do
    for _, entry in ipairs(call('ZRANGE', key .. gate.name, 0, 99)) do
      stop(load_entry(entry).run, 'cancelled', 'overlap: replaced by run ' .. run.id)
    end
  end
  return false
end

-- Whether the work must start over: its capsule is half finished, or its output did not pass.
-- stages/rewinding.py describes `run.rewind`.
function jobs.is_spoiled(run)
  local to = load_step(run, run.rewind.to)
  local function current(address)
    local step = to and load_step(run, address)
    return step and (step.era or 0) >= (to.era or 0) and step
  end
  local last = current(run.rewind.last)
  return run.stranded or current(run.rewind.first) and not (last and last.state == 'succeeded')
end

local function has_tries(run, tries)
  local policy = run.job and run.job.on_failure
  return policy and (tries or 1) < policy.tries
end

local function await_try(step, wait, tries)
  local policy = step.run.job.on_failure
  local delay = math.min(policy.delay * policy.backoff ^ (tries - 1), 86400)
  step.tries = tries + 1
  -- Work that can start over has so many tries in all, wherever each of them fails.
  if step.run.rewind then step.run.tries = step.tries end
  local reason = 'waiting for try ' .. step.tries .. ' of ' .. policy.tries
  park(step, wait, reason, now + math.floor(delay * 1000))
end

-- The failure policy gives the failed step further tries, so the work before it is not redone.
function jobs.tries_again(step)
  local run = step.run
  local tries = run.tries or step.tries or 1
  if not has_tries(run, tries) or not step.node.lane or step.cleanup then return false end
  if step.run.worked then return false end -- delivery has retries of its own
  if run.rewind and jobs.is_spoiled(run) then return false end
  file_attempt(step, 'failed', step.error)
  step.error, step.crashes = nil, nil
  await_try(step, 'timer', tries)
  return true
end

-- Spoiled work winds down as a failing run does, so that none of it still runs in the next try.
function jobs.will_rewind(run)
  if run.worked then return end -- it has given up its gates, and only a person's retry takes them again
  if has_tries(run, run.tries) and jobs.is_spoiled(run) then run.again, run.careful = true, true end
  return run.again
end

-- In place of closing, it begins a generation. Its gates stay held, as between any two tries.
function jobs.rewind(run)
  local step = load_step(run, run.failed)
  for _, field in ipairs(OF_ONE_GENERATION) do run[field] = nil end
  run.generation, run.redo = (run.generation or 0) + 1, { [run.rewind.to] = true }
  step.generation, run.again, run.stranded = run.generation, nil, nil
  await_try(step, 'rewind', run.tries or 1)
end

local function is_paused(name, in_file)
  return in_file or call('SISMEMBER', 'duly:paused', name) == 1
end

local function start_followers(run)
  -- A follower's id takes on the slot or the id that started it all, so it too is recorded once.
  local own = run.name .. '@'
  local origin = string.sub(run.id, 1, #own) == own and string.sub(run.id, #own + 1) or run.id
  for _, spec in ipairs(get_table(run, 'followers') or {}) do
    spec.id, spec.slot, spec.input = spec.name .. '@' .. origin, run.slot, lend(run, run.output)
    spec.after, spec.restored = run.id, run.restored -- it too may have run since the backup
    if not load_run(spec.id) and not slot_is_archived(spec) then
      local follower = record_run(spec)
      if is_paused(spec.name, spec.job.paused) then
        stop(follower, 'skipped', 'the job is paused')
      else
        begin(follower)
      end
    end
  end
end

-- A poll whose work fails gives back the events that it took. `polled` is how long they are kept.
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

-- Note a trouble. Return whether the owner should hear of it, and whether it is new since a recovery.
-- It is kept apart from the inbox, so that an alert which is dismissed stays so.
function jobs.begins(run, trouble)
  local new = call('HSETNX', 'duly:troubles:' .. run.name, trouble, now) == 1
  return new and not run.job.muted, new
end

local function recover(run, text, ...)
  if call('HDEL', 'duly:troubles:' .. run.name, ...) == 0 then return end
  clear_notice((...) .. ':' .. run.name)
  journal({ event = 'recovered', name = run.name, run = run.id, text = text })
  if not run.job.muted then tell({ kind = 'recovered', name = run.name, text = text }) end
end

function jobs.worked(run)
  local troubles = 'duly:troubles:' .. run.name
  if call('EXISTS', troubles) == 1 then
    -- The run that catches up is recorded along with the slots that were missed, and proves nothing.
    local on_time = run.created > (tonumber(call('HGET', troubles, 'missed')) or now)
    recover(run, 'it works again', 'failing', 'capped', on_time and 'missed' or 'failing')
  end
  if run.worked then settle_events(run) end
  start_followers(run)
end

local function report_failure(run)
  local after, trouble = (run.job.on_failure or {})['then'], 'failing'
  local notice = { kind = 'alert', name = run.name, run = run.id, text = 'it is failing' }
  notice.critical = run.job.urgent
  if run.worked then
    trouble, notice.text = 'undelivered', 'its work is done, but was not delivered'
  elseif after == 'review' then
    notice.kind, notice.text = 'review', 'the run failed, and waits for review'
    return notify('review:' .. run.id, notice, jobs.begins(run, trouble))
  elseif after == 'alert' then
    local tries = run.tries or (run.failed and load_step(run, run.failed) or {}).tries or 1
    notice.critical = true
    notice.text = 'critical: it failed after ' .. tries .. (tries > 1 and ' tries' or ' try')
  elseif run.capped then
    return jobs.begins(run, 'capped')
  elseif run.refused then -- its provider's alert has said why
    return
  end
  local key, news, new = trouble .. ':' .. run.name, jobs.begins(run, trouble)
  if new or call('HEXISTS', 'duly:notices', key) == 1 then notify(key, notice, news) end
end

function jobs.ended(run)
  if not run.worked then settle_events(run) end
  if run.state == 'failed' then return report_failure(run) end
  if run.state ~= 'succeeded' then return end
  if not run.worked then return jobs.worked(run) end
  for _, progress in pairs(run.delivery or {}) do
    if cjson.decode(progress).state == 'delivered' then
      return recover(run, 'its messages arrive again', 'undelivered')
    end
  end
end
