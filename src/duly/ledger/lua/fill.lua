-- Start the run of one slot by hand, for a backfill or another scheduler.
--
-- request: run (see record_run)
--          token  made by the caller, so that a resent request gets the first answer
--          range  if a record of several slots covers this one: its id; how many of them come
--                 `before`, the last of which is `previous`; and the `next` slot and its `next_id`
-- reply:   FillReply
-- memory:  refused when full

local spec, run, cut = request.run, load_run(request.run.id), request.range
local passed_over = run and run.state == 'skipped' and not run.started
if run and not passed_over then return cjson.encode({ started = run.filled == request.token }) end
if slot_is_archived(spec) or (not run and is_recorded(spec)) then return cjson.encode({ started = false }) end

local range = cut and load_run(cut.id)
if range and range.slots and range.last_slot >= spec.slot then
  local rest = cjson.decode(cjson.encode(range))
  rest.id, rest.input, rest.slot = cut.next_id, NO_ARGUMENTS, cut.next
  rest.slots = range.slots - cut.before - 1
  if rest.slots > 0 and not load_run(rest.id) then record_run(rest) end
  range.slots, range.last_slot, range.following = cut.before, cut.previous, nil
  if cut.before > 0 then put(range, 'run', range) end
end

-- A record of a missed, paused or overlapping slot becomes its run, with today's definition.
if run then
  for _, key in ipairs({ 'duly:unsaved', 'duly:saved', 'duly:ranges:' .. run.name }) do call('ZREM', key, run.id) end
  use_graphs({ graph = run.graph, followers = get_table(run, 'followers') }, -1)
  call('HDEL', run.key, 'step:start', 'followers')
end
spec.filled = request.token
start_run(record_run(spec))
return write_and_reply({ started = true })
