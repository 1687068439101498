-- The tasks of a durable Celery app. Each message is a run, with the task's id and a graph of two nodes.
-- The first is the task. The second tells Celery of an end that came from outside it, such as a time limit.
--
-- exports: batches

local batches = {}

local TASK_INPUT = '(@task' -- the message begins with the task's arguments
local JOINED_MS = 86400000 -- how long a chord is remembered after its body, so that a late part is ignored
local CHORD_MS = 400 * 86400000 -- how long a chord is kept if its sender has died before sending every part
local SUCCESS = '{"status": "SUCCESS"' -- how Celery's record of one begins

-- `task` is a TaskSpec. In Celery, two messages with one id both run, so the second gets a run of its own.
local function record_task(task, graphs_given, caller)
  local spec, task_id = task.run, task.run.id
  local first = load_run(task_id)
  if first then
    spec.id = task_id .. '~' .. string.sub(redis.sha1hex(spec.delivery_tag), 1, 8)
    if first.delivery_tag == spec.delivery_tag or load_run(spec.id) then return end
    call('SADD', 'duly:same:' .. task_id, spec.id)
  end
  local fields = graphs_given[spec.graph]
  if fields and not has_graph(spec.graph) then call('HSET', 'duly:graph:' .. spec.graph, unpack(fields)) end
  graphs_given[spec.graph], spec.input = nil, TASK_INPUT
  if caller then inherit(spec, caller) end
  local run = record_run(spec)
  put(run, 'task', task.message)
  start_run(run)
  if is_revoked(task_id) then stop_run(run, 'cancelled', 'revoked') end
end

on('run_ended', function(run)
  local task_id = run.delivery_tag and string.match(run.id, '^(.*)~%x+$')
  if task_id then call('SREM', 'duly:same:' .. task_id, run.id) end
end)

-- See count_part.lua.
local function commit_parts(key, chord)
  local last, open = unpack(call('HMGET', key, 'last', 'open'))
  local closed_now, is_latest = 0, false
  for _, part in ipairs(chord.parts) do
    closed_now, is_latest = closed_now + call('HDEL', key, 'open:' .. part), is_latest or part == last
  end
  open = closed_now > 0 and call('HINCRBY', key, 'open', -closed_now) or tonumber(open) or 0
  if not last then return end
  local stored = not (is_latest and chord.body) and call('HGET', key, 'body')
  local body = stored and cjson.decode(stored) or chord.body
  if not body then return end
  if open > 0 then return call('HSET', key, 'body', stored or cjson.encode(body)) end
  call('DEL', key)
  call('HSET', key, 'joined', 1)
  call('PEXPIRE', key, JOINED_MS)
  batches.apply(body)
end

-- Have a chord wait again for the parts that a run has failed. Return false if the chord has ended.
function batches.reopen_parts(run)
  local key = 'duly:chord:' .. run.chord
  if call('HEXISTS', key, 'header') == 0 then return false end
  for _, part in ipairs(run.parts) do call('HINCRBY', key, 'count', -call('HDEL', key, 'part:' .. part)) end
  call('HDEL', key, 'last', 'body')
  run.chord, run.parts = nil, nil
  return true
end

local function begin_chord(key, chord)
  call('HDEL', key, 'joined') -- a frozen chord may be sent again
  call('HSET', key, 'header', chord.header)
  if chord.size then call('HSET', key, 'size', chord.size) end
  call('PEXPIRE', key, CHORD_MS)
end

-- Do what Celery's Redis backend does, which never replaces a success.
local function store_result(key, result)
  if call('GETRANGE', key, 0, #SUCCESS - 1) == SUCCESS then return end
  if result.expires then call('SET', key, result.value, 'EX', result.expires) else call('SET', key, result.value) end
  call('PUBLISH', key, result.value)
end

-- The backend often has a database of its own. Whatever happens there, the script goes on in the ledger's.
local function store_result_in_its_database(key, result)
  local own = request.db or 0
  if result.db == own then return store_result(key, result) end
  call('SELECT', result.db)
  local stored, why = pcall(store_result, key, result)
  call('SELECT', own)
  if not stored then error(why) end
end

function batches.apply(batch, caller)
  local chords = batch.chords or {}
  for id, chord in pairs(chords) do
    if chord.header then begin_chord('duly:chord:' .. id, chord) end
  end
  for _, task in ipairs(batch.tasks or {}) do record_task(task, batch.graphs, caller) end
  for key, result in pairs(batch.results or {}) do store_result_in_its_database(key, result) end
  for id, chord in pairs(chords) do
    if chord.parts then commit_parts('duly:chord:' .. id, chord) end
  end
end

-- Apply what Celery's tracer has sent and stored after the task's body, together with the task's result.
function batches.commit(step, batch)
  if not is_live(step) then return end
  local run, retry = step.run, batch.retry
  run.reported = not (retry or batch.unreported) or nil
  batches.apply(batch, run)
  for id, chord in pairs(batch.chords or {}) do
    if chord.failed then run.chord, run.parts = id, chord.parts end
  end
  if not retry then return end
  put(run, 'task', retry.message)
  run.priority = retry.run.priority
  if is_revoked(retry.run.id) then stop_run(run, 'cancelled', 'revoked') end
end
