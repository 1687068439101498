-- Record a job's due slots and advance its RedBeat entry, as one transition.
--
-- request: schedule (RedBeat's sorted set), and firings, each with
--            entry, version, due  the entry as the scheduler read it; if it has changed since,
--                                 another scheduler or an edit came first, and nothing is done
--            runs                 one for each slot; one with `missed`, a reason, is only recorded
--            paused               whether the job's file pauses it
--            next, meta           the entry's new score and RedBeat's note of its last run
-- reply:   FireReply
-- include: clock
-- memory:  refused when full

-- A pause has one record, which grows: a paused job may have a slot every second for months.
local function record_paused(spec, following)
  local id = call('ZRANGE', 'duly:ranges:' .. spec.name, -1, -1)[1]
  local record, count, last = id and load_run(id), spec.slots or 1, spec.last_slot or spec.slot
  if record and record.following == spec.slot then
    record.slots, record.last_slot, record.following = record.slots + count, last, following
    return put(record, 'run', record)
  end
  spec.missed, spec.slots, spec.last_slot, spec.following = nil, count, last, following
  stop_run(record_run(spec), 'skipped', 'the job is paused')
end

local function record_slot(spec)
  local reason = spec.missed
  spec.missed = reason and true
  local run = record_run(spec)
  if not reason then return start_run(run) end
  stop_run(run, 'skipped', reason)
  call_back('slot_missed', run)
end

local fired, latest = {}, now
for _, firing in ipairs(request.firings) do
  local current = tonumber(call('ZSCORE', request.schedule, firing.entry)) == firing.due
    and call('HGET', firing.entry, 'version') == firing.version
  if current then
    local name = current_name(firing.runs[1].name)
    local paused, resumed = is_paused(name, firing.paused), call('HGET', 'duly:resumed', name)
    for index, spec in ipairs(firing.runs) do
      isolated(spec.id, function()
        -- A backfill, or the host's own cron, may have been first.
        local new = not is_recorded(spec)
        if new and (paused or spec.slot <= (tonumber(resumed) or 0)) then
          record_paused(spec, firing.runs[index + 1] and firing.runs[index + 1].slot or firing.next)
        elseif new then
          fired[#fired + 1] = spec.id
          record_slot(spec)
        end
      end)
    end
    call('ZADD', request.schedule, firing.next, firing.entry)
    call('HSET', firing.entry, 'meta', firing.meta)
    latest = math.max(latest, firing.runs[#firing.runs].slot * 1000)
  end
end
note_scheduled(latest)
return write_and_reply({ fired = fired })
