-- The clock has gone back: move a job's entry back to its next slot from now.
--
-- The slots that were recorded as missed, paused or overlapping while the clock was ahead are still to come,
-- so their records are dropped. A slot that has run keeps its record, and does not run again.
--
-- request: schedule (RedBeat's sorted set), entry, name, next (the slot)
--          range  if a record of several slots reaches past now: its id, and its new `slots` and `last_slot`
--          skip   how many of the records from the future an earlier request has kept
-- reply:   RescheduleReply

local PAGE = 200
local index, kept = 'duly:runs:' .. request.name, request.skip

local range = request.range and load_run(request.range.id)
if range then
  range.slots, range.last_slot, range.following = request.range.slots, request.range.last_slot, nil
  put(range, 'run', range)
end

local ids = call('ZRANGE', index, now * 1000, '+inf', 'BYSCORE', 'LIMIT', kept, PAGE)
for _, id in ipairs(ids) do
  local read, run = pcall(load_run, id)
  if read and run and run.state == 'skipped' and not run.started and (run.slot or 0) >= request.next then
    use_graphs({ graph = run.graph, followers = get_table(run, 'followers') }, -1)
    for _, key in ipairs({ RUNS, index, 'duly:saved', 'duly:ranges:' .. run.name }) do call('ZREM', key, id) end
    call('UNLINK', run.key)
    call('ZADD', 'duly:unsaved', 0, id) -- with this score, it is deleted from history
  else
    kept = kept + 1
  end
end
if #ids == PAGE then return write_and_reply({ skip = kept }) end

if (tonumber(call('HGET', 'duly:resumed', request.name)) or 0) >= request.next then
  call('HSET', 'duly:resumed', request.name, request.next - 1)
end
call('ZADD', request.schedule, 'XX', 'LT', request.next, request.entry)
return write_and_reply({})
