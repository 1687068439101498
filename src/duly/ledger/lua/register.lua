-- Give a new executor its lease, and record which ready queues it may claim from.
--
-- request: executor, about (JSON, for people and for its neighbours), ready queues
--          lease  its length, which each worker chooses for itself

local executor, ready_queues = request.executor, { 0, LEDGER_QUEUE }
for _, ready_queue in ipairs(request.ready_queues) do
  ready_queues[#ready_queues + 1] = 0
  ready_queues[#ready_queues + 1] = ready_queue
end
call('DEL', 'duly:serves:' .. executor)
call_with('ZADD', 'duly:serves:' .. executor, ready_queues)
call('HSET', 'duly:executor:' .. executor, 'about', request.about, 'lease', request.lease)
if call('HSETNX', 'duly:executor:' .. executor, 'epoch', 0) == 1 then
  wake_snoozed() -- a new process may have a new key
end
call('ZADD', LEASES, now, executor)
return cjson.encode({})
