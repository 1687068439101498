-- Replace a reservation by what its call cost. There is no fence: what was spent is the truth.
--
-- request: run, token
--          uses      what it cost, which may be nothing; without it, the worst case stands
--          answered  whether the provider served the call, which ends a pause that it was probing
--          hold      name, reason, length, key, and for a pause, alert
-- reply:   SpendReply
-- include: accounts

local text = call('HGET', RESERVED, request.token)
if not text then return cjson.encode({}) end

local reservation = cjson.decode(text)
release(request.token, reservation, request.uses)

local probe = reservation.probe
local probed = probe and call('HGET', HOLDS, probe)
if probed and request.answered then
  call('HDEL', HOLDS, probe)
  clear_notice('provider:' .. probe)
  wake_snoozed()
  journal({ event = 'recovered', name = probe, run = request.run, text = 'it answers again' })
  call_back('alert', { kind = 'recovered', name = probe, text = 'it answers again' })
elseif probed then
  probed = cjson.decode(probed)
  probed.probing = nil
  call('HSET', HOLDS, probe, cjson.encode(probed))
end

local hold = request.hold
if hold then
  local old = cjson.decode(call('HGET', HOLDS, hold.name) or '{}')
  hold.due = math.max(now + hold.length, old.due or 0)
  call('HSET', HOLDS, hold.name, cjson.encode(hold))
  local refused = hold.alert and load_run(request.run)
  if refused then
    refused.refused = true -- until its next call
    put(refused, 'run', refused)
  end
  if hold.alert and not old.alert then
    notify('provider:' .. hold.name, { kind = 'alert', name = hold.name, run = request.run, text = hold.alert })
  end
end
return write_spend_and_reply({})
