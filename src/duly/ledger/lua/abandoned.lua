-- Delete values that were stored for a run which was never recorded, or has left.
--
-- request: runs, {id: how many fields it had when it was first seen without a record}

for id, fields in pairs(request.runs) do
  local key = 'duly:run:' .. id
  if call('HEXISTS', key, 'run') == 0 and call('HLEN', key) == fields then call('UNLINK', key) end
end
return cjson.encode({})
