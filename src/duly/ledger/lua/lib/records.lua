-- Runs and steps as Lua tables. A script reads each at most once, and write() stores the changed ones
-- together as the script ends.
--
-- A table's metatable supplies some fields that are not stored, such as run.id and step.node.

local runs, changed, closed
local races, functions = {}, {} -- in first.lua and functions.lua

local function cache_run(id, run)
  local known = { id = id, key = 'duly:run:' .. id, steps = {}, frames = {}, writes = {} }
  runs[id] = setmetatable(run, { __index = known })
  return run
end

local function load_run(id)
  if runs[id] then return runs[id] end
  local text = call('HGET', 'duly:run:' .. id, 'run')
  return text and cache_run(id, cjson.decode(text))
end

-- Set a field of the run's hash to a string, or to a table that is encoded when it is written.
local function put(run, field, value)
  if not run.writes.run then
    run.writes.run = run
    changed[#changed + 1] = run
  end
  run.writes[field] = value
end

local function get(run, field)
  return run.writes[field] or call('HGET', run.key, field)
end

local function get_table(run, field)
  local value = get(run, field)
  return type(value) == 'string' and cjson.decode(value) or value
end

local function save(step)
  put(step.run, step.field, step)
end

local function add_to(run, counter, change)
  local count = (run[counter] or 0) + change
  run[counter] = count > 0 and count or nil
end

-- A canvas that a step returns runs in a frame of its own, whose id prefixes the addresses inside it.
local function frame_of(run, prefix)
  if prefix == '' then return run end
  run.frames[prefix] = run.frames[prefix] or get_table(run, 'frame:' .. prefix)
  return run.frames[prefix]
end

local START = { kind = 'start', next = 0, name = 'the run' }
local graphs, remembered = {}, 0 -- a graph never changes, so its nodes outlast a request

local function node_of(graph, number)
  local node = graphs[graph] and graphs[graph][number]
  if node then return node end
  node = cjson.decode(call('HGET', 'duly:graph:' .. graph, number))
  if remembered >= 2000 then graphs, remembered = {}, 0 end
  graphs[graph], remembered = graphs[graph] or {}, remembered + 1
  graphs[graph][number] = node
  return node
end

-- An address is [frame/]node[.index]..., with one index for every `each` around the node.
local function cache_step(run, address, step)
  local known = { run = run, address = address, field = 'step:' .. address }
  known.entry = address .. ' ' .. run.id
  if address == 'start' then
    known.prefix, known.indices, known.node = '', '', START
  else
    local prefix = string.match(address, '^%x+/') or ''
    local number, indices = string.match(address, '^(%d+)(.*)', #prefix + 1)
    known.prefix, known.indices, known.graph = prefix, indices, frame_of(run, prefix).graph
    known.node = node_of(known.graph, number)
  end
  run.steps[address] = setmetatable(step, { __index = known })
  return step
end

local function load_step(run, address)
  if run.steps[address] then return run.steps[address] end
  local text = call('HGET', run.key, 'step:' .. address)
  local step = text and cjson.decode(text)
  -- After a retry, a step may have returned another canvas than the one that this record is of.
  if step and step.canvas and step.canvas ~= frame_of(run, string.match(address, '^%x+/')).graph then
    return
  end
  return step and cache_step(run, address, step)
end

-- An entry is how ready queues, wait lists, timers and the inbox name a step: "ADDRESS RUN".
local function load_entry(entry)
  local address, id = string.match(entry, '^(%S+) (.*)$')
  local run = load_run(id)
  return run and load_step(run, address)
end

-- Keep an attempt that another will follow, since the step's own record describes only the latest.
local function record_attempt(step, state, error)
  local field = 'attempt:' .. step.address .. ':' .. step.attempt
  put(step.run, field, get(step.run, field) or {
    state = state, started = step.started, ended = step.ended or now, executor = step.executor,
    queued = step.queued, error = error,
  })
end

-- Whether a step may still go on. It may not once a retry has begun a new generation. While its run is
-- ending, only the current undo step or error handler may. Nor may one that has lost a race.
local function is_live(step)
  local run = step.run
  return step.generation == run.generation
    and (not run.ending or (step.cleanup ~= nil and step.cleanup == run.cleaning))
    and not (run.has_dropped and races.is_dropped(step))
end

-- Have a run saved in history. Each change alters its score, by which saved.lua knows of one that came late.
local function mark_unsaved(id)
  if call('ZADD', 'duly:unsaved', 'NX', now, id) == 0 then call('ZINCRBY', 'duly:unsaved', 0.001, id) end
end

local function write(run)
  if not run.ended then
    local idle = run.parked and not run.running and not run.enqueued
    run.state = idle and 'waiting' or run.started and 'running' or 'queued'
  end
  local fields, record = {}, nil
  for field, value in pairs(run.writes) do
    fields[#fields + 1] = field
    fields[#fields + 1] = type(value) == 'table' and cjson.encode(value) or value
    if field == 'run' then record = fields[#fields] end
  end
  call_with('HSET', run.key, fields)
  if run.ended then mark_unsaved(run.id) end
  -- Announce the end only after it is stored. All of a server's databases share its channels, so the
  -- channel's name includes the database.
  if closed[run] and run.ended then
    call('ZREM', OPEN, run.id)
    call('PUBLISH', (request.db and 'duly:done/' .. request.db .. ':' or 'duly:done:') .. run.id, record)
  end
end
