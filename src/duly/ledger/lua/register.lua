-- Give a new executor its lease, and record which lanes it may claim from.
--
-- request: executor, about (JSON, for people and for its neighbours), lanes
--          lease  its length, which each worker chooses for itself

local executor, lanes = request.executor, { 0, OWN_LANE }
for _, lane in ipairs(request.lanes) do
  lanes[#lanes + 1] = 0
  lanes[#lanes + 1] = lane
end
call('DEL', 'duly:knows:' .. executor)
call_with('ZADD', 'duly:knows:' .. executor, lanes)
call('HSET', 'duly:executor:' .. executor, 'about', request.about, 'lease', request.lease)
if call('HSETNX', 'duly:executor:' .. executor, 'epoch', 0) == 1 then
  wake_held_calls() -- a new process may have a new key
end
call('ZADD', LEASES, now, executor)
return cjson.encode({})
