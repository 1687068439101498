-- Delete runs that are in history, unless they must stay.
--
-- request: runs, each with id, and
--            seen    the SHA-1 of the record that history has, if it has one
--            graphs  those that it uses, but for its own
--            digest  if a caller chose its id: what a second call with that id is compared to
--          keep   for how long after a run's end its id or slot stays taken, in milliseconds
--          later  the new score in duly:saved of those that must stay
-- reply:   TrimReply
-- include: archiving

local deleted, released, newest = {}, {}, 0

local function remember(run, digest)
  local left = run.ended + request.keep - now
  -- Ten minutes at least: its children go after it, and a new run would take them for its own.
  if run.named then call('SET', 'duly:id:' .. run.id, digest or '', 'PX', math.max(left, 600000)) end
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

-- Return whether the run has left Redis.
local function trim(given)
  local text = call('HGET', 'duly:run:' .. given.id, 'run')
  if not text then return true end
  if call('ZSCORE', 'duly:unsaved', given.id) or not call('ZSCORE', 'duly:saved', given.id) then return end
  -- The database has lost it, as in a failover, so it is written again.
  if redis.sha1hex(text) ~= given.seen then return mark_unsaved(given.id) end
  local run = cache_run(given.id, cjson.decode(text))
  if not may_archive(run) then return end
  remember(run, given.digest)
  call_back('run_archived', run)
  release(run.graph)
  for _, graph in ipairs(given.graphs or {}) do release(graph) end
  newest = math.max(newest, (run.created + 2) * 1000)
  call('ZREM', 'duly:runs:' .. run.name, run.id)
  if run.slot then call('ZREM', 'duly:ranges:' .. run.name, run.id) end
  call('UNLINK', run.key, 'duly:log:' .. run.id, 'duly:parked:' .. run.id)
  runs[run.id] = nil
  return true
end

-- One that leaves may free another, such as its child.
local waiting = request.runs
for _ = 1, 3 do
  local rest = {}
  for _, given in ipairs(waiting) do
    local read, left = pcall(trim, given)
    if read and left then deleted[#deleted + 1] = given.id else rest[#rest + 1] = given end
  end
  if #rest == #waiting then break end
  waiting = rest
end
for _, given in ipairs(waiting) do call('ZADD', 'duly:saved', 'XX', 'GT', request.later, given.id) end
call_with('ZREM', 'duly:saved', deleted)
for graph, count in pairs(released) do use_graph(graph, -count) end
if newest > (tonumber(call('HGET', META, 'trimmed')) or 0) then call('HSET', META, 'trimmed', string.format('%d', newest)) end
return cjson.encode({ deleted = deleted })
