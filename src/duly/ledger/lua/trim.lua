-- Delete runs that are in the archive, unless they have changed since they were read.
--
-- request: runs, each with id, and
--            seen    the SHA-1 of its record
--            graphs  those that it uses, but for its own
--            digest   if a caller chose its id: what a second call with that id is compared to
--          keep  for how long after a run's end its id or slot stays taken, in milliseconds
-- reply:   TrimReply
-- include: archiving

local deleted, released = {}, {}

local function remember(run, digest)
  local left = run.ended + request.keep - now
  -- Ten minutes at least: its children go after it, and a new run would take them for its own.
  if digest then call('SET', 'duly:id:' .. run.id, digest, 'PX', math.max(left, 600000)) end
  if left <= 0 then return end
  local passed_over = run.state == 'skipped' and not run.started -- a backfill may yet run it
  if is_slot(run) and not passed_over then
    local key, bit = slot_bit(run.name, run.slot)
    call('SETBIT', key, bit, 1)
    if call('PTTL', key) < left then call('PEXPIRE', key, left) end
  end
end

local function release(graph)
  if graph then released[graph] = (released[graph] or 0) + 1 end
end

for _, given in ipairs(request.runs) do
  local text = call('HGET', 'duly:run:' .. given.id, 'run')
  local run = text and redis.sha1hex(text) == given.seen and cache_run(given.id, cjson.decode(text))
  if run and may_archive(run) then
    remember(run, given.digest)
    call_back('run_archived', run)
    release(run.graph)
    for _, graph in ipairs(given.graphs or {}) do release(graph) end
    call('ZREM', 'duly:runs:' .. run.name, run.id)
    if run.slot then call('ZREM', 'duly:ranges:' .. run.name, run.id) end
    if run.state ~= 'succeeded' then call('ZREM', 'duly:ended:' .. run.state, run.id) end
    call('UNLINK', run.key, 'duly:log:' .. run.id, 'duly:parked:' .. run.id)
    deleted[#deleted + 1] = run.id
  end
end
call_with('ZREM', RUNS, deleted)
for graph, count in pairs(released) do use_graph(graph, -count) end
return cjson.encode({ deleted = #deleted })
