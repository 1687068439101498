-- Record a job's due slots and advance its RedBeat entry, as one transition.
--
-- request: schedule (RedBeat's sorted set), and firings, each with
--            entry, version, due  the entry as the scheduler read it; if it has changed since,
--                                 another scheduler or an edit came first, and nothing is done
--            runs                 one for each slot; one with `missed`, a reason, is only recorded
--            paused               whether the job's file pauses it
--            next, meta           the entry's new score and RedBeat's note of its last run
-- reply:   fired, the ids of the new runs

-- A pause has one record, which grows: a paused job may have a slot every second for months.
local function record_paused(entry, spec)
  local id = call('HGET', entry, 'pause')
  local record = id and load_run(id)
  if record and record.ended and not record.started then
    record.slots, record.last_slot = (record.slots or 1) + (spec.slots or 1), spec.last_slot or spec.slot
    return put(record, 'run', record)
  end
  spec.missed = nil
  call('HSET', entry, 'pause', spec.id)
  stop(record_run(spec), 'skipped', 'the job is paused')
end

local function record_slot(spec)
  local reason = spec.missed
  spec.missed = reason and true
  local run = record_run(spec)
  if not reason then return begin(run) end
  stop(run, 'skipped', reason)
  notify('missed:' .. run.name, { kind = 'alert', name = run.name, run = run.id, text = reason })
end

local fired = {}
for _, firing in ipairs(request.firings) do
  local current = tonumber(call('ZSCORE', request.schedule, firing.entry)) == firing.due
    and call('HGET', firing.entry, 'version') == firing.version
  if current then
    local name = firing.runs[1].name
    local paused, resumed = is_paused(name, firing.paused), call('HGET', 'duly:resumed', name)
    for _, spec in ipairs(firing.runs) do
      if load_run(spec.id) then -- a backfill, or the host's own cron, was first
        call('HDEL', firing.entry, 'pause')
      elseif paused or spec.slot <= (tonumber(resumed) or 0) then
        record_paused(firing.entry, spec)
      else
        call('HDEL', firing.entry, 'pause')
        fired[#fired + 1] = spec.id
        record_slot(spec)
      end
    end
    call('ZADD', request.schedule, firing.next, firing.entry)
    call('HSET', firing.entry, 'meta', firing.meta)
  end
end
return conclude({ fired = fired })
