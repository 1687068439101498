-- Bring a run back from history. Its fields and log have been put under another id.
--
-- request: run, staged (that id), record, created (in microseconds), graphs (those that it uses, but for its own)
--          Without a record, it only keeps a run that is here from leaving for a while.
-- reply:   RecallReply

local key, staged = 'duly:run:' .. request.run, 'duly:run:' .. (request.staged or '')
local log = 'duly:log:' .. (request.staged or '')
local run = load_run(request.run)
if run then
  call('UNLINK', staged, log)
elseif request.record and call('EXISTS', staged) == 1 then
  call('PERSIST', staged)
  call('RENAME', staged, key)
  if call('PERSIST', log) == 1 then call('RENAME', log, 'duly:log:' .. request.run) end
  run = cache_run(request.run, cjson.decode(request.record))
  call('ZADD', 'duly:saved', run.ended, run.id)
  call('ZADD', 'duly:runs:' .. run.name, request.created, run.id)
  if run.slots then call('ZADD', 'duly:ranges:' .. run.name, run.slot, run.id) end
  use_graphs(run, 1)
  for _, graph in ipairs(request.graphs) do use_graph(graph, 1) end
end
if run then
  run.recalled = now
  put(run, 'run', run)
end
return write_and_reply({ here = run and true or false })
