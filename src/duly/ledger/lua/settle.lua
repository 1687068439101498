-- Replace a reservation by what its call cost. There is no fence: what was spent is the truth.
--
-- request: run, token
--          uses      what it cost, which may be nothing; without it, the worst case stands
--          answered  whether the provider served the call, which ends a pause that it was probing
--          hold      name, reason, length, key, and for a pause, alert

local run = load_run(request.run)
local charge = run and get_table(run, 'charge:' .. request.token)
if not charge or not charge.payer then return cjson.encode({}) end

local closed = close_charge(run, request.token, charge)
closed.unsettled = not request.uses or nil
if request.uses then
  book(charge.payer, charge.uses[1], -1)
  for _, use in ipairs(request.uses) do book(charge.payer, use, 1) end
  closed.uses = request.uses
end

local probed = charge.probe and call('HGET', HOLDS, charge.probe)
if probed and request.answered then
  call('HDEL', HOLDS, charge.probe)
  clear_notice('provider:' .. charge.probe)
  journal({ event = 'recovered', name = charge.probe, run = run.id, text = 'it answers again' })
elseif probed then
  probed = cjson.decode(probed)
  probed.probing = nil
  call('HSET', HOLDS, charge.probe, cjson.encode(probed))
end

local hold = request.hold
if hold then
  local old = cjson.decode(call('HGET', HOLDS, hold.name) or '{}')
  hold.due = math.max(now + hold.length, old.due or 0)
  call('HSET', HOLDS, hold.name, cjson.encode(hold))
  if hold.alert and not old.alert then
    notify('provider:' .. hold.name, { kind = 'alert', name = hold.name, run = run.id, text = hold.alert })
  end
end
return conclude_spend({})
