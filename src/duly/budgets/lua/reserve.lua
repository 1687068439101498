-- Reserve a call's worst case against every cap at once, unless its provider is on hold.
--
-- request: executor, entry, attempt, token (one for each call), model
--          payer  runs (this one, then its parents), name (the last one's), owners, periods, from, to
--          needs  {unit: {most, least}}; less than `most` is granted only if no more can come free
--          caps   each with unit, limit, notice, text, and either run or period and owner
--          holds  the names of the holds that apply; key, a digest of the provider's key
--          kept_by  for a call that outlives its claim: a key that exists from before the call is sent
--                   until after it is settled
-- reply:   SpendReply
-- include: accounts

local PROBE_POLL = 5000 -- how soon the others ask how a probe went

local step, payer = load_entry(request.entry), request.payer
if not holds_claim(step, request.executor, request.attempt) or not is_live(step) then
  return cjson.encode({ outcome = 'stale' })
end
local known = get_table(step.run, 'charge:' .. request.token)
if known and known.uses[1] then return cjson.encode({ outcome = 'go', granted = known.uses[1] }) end
if is_another_day(payer) then return cjson.encode({ outcome = 'clock', now = now }) end

local probe, probed
for _, name in ipairs(request.holds) do
  local hold = cjson.decode(call('HGET', HOLDS, name) or '{}')
  if hold.due and hold.due > now and hold.key == request.key then
    local delay = math.min(hold.due - now, hold.probing and PROBE_POLL or math.huge)
    return cjson.encode({ outcome = 'held', reason = hold.reason, delay = delay })
  elseif hold.alert then
    probe, probed = name, hold
  elseif hold.due then
    call('HDEL', HOLDS, name)
  end
end

-- Close some of the reservations whose steps have died, and go on for as long as any turn up.
local function release_dead_reservations()
  local found
  repeat
    found = false
    local sample = call('HRANDFIELD', RESERVED, 5, 'WITHVALUES')
    for index = 1, #sample, 2 do
      local reservation = cjson.decode(sample[index + 1])
      if is_dead(reservation) then
        release(sample[index], reservation, reservation.kept_by and {}) -- one without its key was never sent
        found, work_left = true, work_left - 10
      end
    end
  until not found or work_left <= 0
end

local function account_of(cap)
  return cap.run and run_account(cap.run) or period_account(payer, cap.period, cap.owner)
end

local function check_caps()
  local granted, busy = { model = request.model }, nil
  for unit, need in pairs(request.needs) do granted[unit] = need.most end
  for index, cap in ipairs(request.caps) do
    local account, need = account_of(cap), request.needs[cap.unit]
    local left, held = cap.limit - (account[cap.unit] or 0), account['held_' .. cap.unit] or 0
    local spent = cap.limit - left - held
    if left + held < need.least then return { outcome = 'over', cap = index, spent = spent } end
    -- Lasting calls leave half of what the workspace has left to others, which could else wait for a day.
    local lasting = account['held_lasting_' .. cap.unit] or 0
    local room = (left + held) / (request.kept_by and cap.owner == '' and 2 or 1)
    if lasting > 0 and lasting + need.most > room then
      busy = { outcome = 'busy', cap = index, spent = spent, lasting = true }
    elseif left < need.most and held > 0 then
      busy = busy or { outcome = 'busy', cap = index, spent = spent }
    end
    granted[cap.unit] = math.min(granted[cap.unit], left)
  end
  return busy or { outcome = 'go', granted = granted }
end

local reply = check_caps()
if reply.outcome == 'busy' or request.attempt > 1 then
  release_dead_reservations()
  reply = check_caps()
end

if reply.outcome == 'over' then
  -- The account remembers having told, so that an alert which is dismissed stays so.
  local cap = request.caps[reply.cap]
  local account, told = account_of(cap), 'told_' .. cap.unit
  -- Mark the run and its parents, so that their failures raise no alert beside the cap's.
  local stopped = step.run
  while stopped do
    stopped.capped = true
    put(stopped, 'run', stopped)
    stopped = (stopped.parent and load_entry(stopped.parent) or {}).run
  end
  if account[told] ~= cap.limit then
    account[told] = cap.limit
    notify(cap.notice, { kind = 'alert', name = payer.name, run = step.run.id, text = cap.text })
  end
elseif reply.outcome == 'go' then
  for _, cap in ipairs(request.caps) do
    local account, told = account_of(cap), 'told_' .. cap.unit
    local new_period = cap.period and not account[cap.unit]
    if new_period or (account[told] or cap.limit) ~= cap.limit then
      account[told] = nil
      clear_notice(cap.notice)
    end
  end
  if probe then
    probed.due, probed.key, probed.probing = now + probed.length, request.key, true
    call('HSET', HOLDS, probe, cjson.encode(probed))
  end
  local reservation = {
    entry = request.entry, attempt = request.attempt, executor = request.executor,
    payer = payer, use = reply.granted, probe = probe, kept_by = request.kept_by,
  }
  local charge = {
    address = step.address, attempt = request.attempt, at = now, uses = { reply.granted }, unsettled = true,
  }
  step.run.refused = nil
  count_run(payer)
  book(payer, reply.granted, 1, true)
  hold_back(reservation, 1)
  put(step.run, 'charge:' .. request.token, charge)
  call('HSET', RESERVED, request.token, cjson.encode(reservation))
end
return write_spend_and_reply(reply)
