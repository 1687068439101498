-- Drop values and graphs that were stored for a run which was never recorded, or has left.
--
-- request: keys, {key: [the field that it would have if it were in use, how many it had]}

for key, seen in pairs(request.keys) do
  if call('HEXISTS', key, seen[1]) == 0 and call('HLEN', key) == seen[2] then
    if seen[1] == 'run' then call('UNLINK', key) else call('PEXPIRE', key, 60000) end
  end
end
return cjson.encode({})
