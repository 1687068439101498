-- Hand out the alerts that have yet to be sent, as a batch with an id.
--
-- Everyone gets the same batch until someone says that its run is recorded. That run's id is the
-- batch's, so any number of schedulers, and any crash among them, make one run of it.
--
-- request: done (a batch's id)
-- reply:   id and alerts, if there are any

local BATCH = 'duly:alerts:batch'
local batch = call('GET', BATCH)
if batch and cjson.decode(batch).id ~= request.done then return batch end

local alerts = call('LPOP', 'duly:alerts', 1000)
if not alerts then
  call('DEL', BATCH)
  return cjson.encode({})
end
batch = cjson.encode({ id = string.format('%d-%d', math.floor(now / 1000), next_sequence()), alerts = alerts })
call('SET', BATCH, batch)
return batch
