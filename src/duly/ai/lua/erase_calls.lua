-- Erase deferred calls. One that is still in a batch stays, with an empty body, so that its cost is settled.
--
-- request: keys

for _, key in ipairs(request.keys) do
  if call('HEXISTS', key, 'body') == 1 then call('HSET', key, 'body', '') else call('DEL', key) end
end
return cjson.encode({})
