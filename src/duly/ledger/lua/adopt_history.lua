-- Record which database is this ledger's history, unless another process has chosen one meanwhile.
--
-- request: id, place
--          replaces  the id that the caller found here, or ''
--          has_runs  whether it may hold runs that Redis does not

if (call('HGET', META, 'history') or '') == request.replaces then
  call('HSET', META, 'history', request.id, 'history_place', request.place)
  if request.has_runs then call('HSET', META, 'trimmed', string.format('%d', (now + 1) * 1000)) end
end
return cjson.encode({})
