-- Start the run of one slot by hand, for a backfill or another scheduler.
--
-- request: run (see record_run), following (the id and slot of the job's next slot)
--          token  made by the caller, so that a resent request gets the first answer
-- reply:   started = false if the slot has a run already

local spec, run = request.run, load_run(request.run.id)
local passed_over = run and run.state == 'skipped' and not run.started
if run and not passed_over then return cjson.encode({ started = run.filled == request.token }) end

-- A record of a missed, paused or overlapping slot becomes its run, with today's definition.
if run then
  call('ZREM', 'duly:ended:skipped', run.id)
  call('HDEL', run.key, 'step:start')
  if run.slots then -- it stood for later slots too, which keep it under an id of their own
    local rest = cjson.decode(cjson.encode(run))
    rest.id, rest.input = request.following.id, '([[],{}]'
    rest.slot, rest.slots = request.following.slot, run.slots > 2 and run.slots - 1 or nil
    if not load_run(rest.id) then call('ZADD', 'duly:ended:skipped', now, record_run(rest).id) end
  end
end
spec.filled = request.token
begin(record_run(spec))
return conclude({ started = true })
