-- Record a job's due slots and advance its RedBeat entry, as one transition.
--
-- request: schedule (RedBeat's sorted set), and firings, each with
--            entry, version, due  the entry as the scheduler read it; if it has changed since,
--                                 another scheduler or an edit came first, and nothing is done
--            runs                 one for each slot; one with `skipped` is only recorded
--            next, meta           the entry's new score and RedBeat's note of its last run
-- reply:   fired, the ids of the new runs

local fired = {}
for _, firing in ipairs(request.firings) do
  local current = tonumber(call('ZSCORE', request.schedule, firing.entry)) == firing.due
    and call('HGET', firing.entry, 'version') == firing.version
  if current then
    for _, spec in ipairs(firing.runs) do
      if not load_run(spec.id) then
        local skipped = spec.skipped
        spec.skipped = nil
        local run = record_run(spec)
        if skipped then stop(run, 'skipped', skipped) else begin(run) end
        fired[#fired + 1] = run.id
      end
    end
    call('ZADD', request.schedule, firing.next, firing.entry)
    call('HSET', firing.entry, 'meta', firing.meta)
  end
end
return conclude({ fired = fired })
