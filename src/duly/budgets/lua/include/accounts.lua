-- Accounts, and the charges that are booked to them. Money is in billionths of a dollar.
--
-- A reservation is booked as spent from the start, and corrected when it is settled, so one that a
-- crash leaves open needs nobody to count it. `held_*` is the part that may yet come back, and
-- `unconfirmed` the dollars that are only the worst case of a call that has had no answer.
-- `held_lasting_*` is the part of `held_*` for calls which may take hours, and so outlive their claims.

-- luacheck: push ignore 211
-- Each script that includes this file uses only a part of it.
local RESERVED, HOLDS = 'duly:reserved', 'duly:holds'
local SPEND_KEPT = 400 * 86400000
local UNITS = { 'usd', 'unpriced' }

local rows = {}

local function row(key, field)
  rows[key] = rows[key] or {}
  rows[key][field] = rows[key][field] or cjson.decode(call('HGET', key, field) or '{}')
  return rows[key][field]
end

local function add(account, counter, change)
  local total = (account[counter] or 0) + (change or 0)
  account[counter] = total > 0 and total or nil
end

local function run_account(id)
  local run = load_run(id)
  if not run then return {} end -- one that has been deleted
  run.spend = run.spend or {}
  put(run, 'run', run)
  return run.spend
end

-- A job may be renamed while a call is in flight. Its run has the name that its accounts have.
local function owner_now(payer, owner)
  local run = owner == payer.name and load_run(payer.runs[#payer.runs])
  return run and run.name or owner
end

local function period_account(payer, period, owner)
  return row('duly:spend:' .. period, owner_now(payer, owner))
end

local function accounts_of(payer)
  local accounts = {}
  for _, id in ipairs(payer.runs) do accounts[#accounts + 1] = run_account(id) end
  for _, period in pairs(payer.periods) do
    for _, owner in ipairs(payer.owners) do accounts[#accounts + 1] = period_account(payer, period, owner) end
  end
  return accounts
end

local function cost_line(payer, use)
  return row('duly:costs:' .. payer.periods.day, owner_now(payer, payer.name) .. ' ' .. use.model)
end

local function book(payer, use, sign, unconfirmed)
  local line = cost_line(payer, use)
  add(line, 'calls', sign)
  for _, saving in ipairs({ 'cache_saving', 'batch_saving' }) do -- writing to a cache is a loss, so no add()
    if use[saving] then line[saving] = (line[saving] or 0) + sign * use[saving] end
  end
  for _, account in ipairs({ line, unpack(accounts_of(payer)) }) do
    for _, unit in ipairs(UNITS) do add(account, unit, sign * (use[unit] or 0)) end
    if unconfirmed then add(account, 'unconfirmed', sign * (use.usd or 0)) end
    add(account, 'tokens', sign * ((use.input or 0) + (use.output or 0)))
  end
end

local function hold_back(reservation, sign)
  local payer, use = reservation.payer, reservation.use
  for _, account in ipairs(accounts_of(payer)) do
    for _, unit in ipairs(UNITS) do
      add(account, 'held_' .. unit, sign * (use[unit] or 0))
      if reservation.kept_by then add(account, 'held_lasting_' .. unit, sign * (use[unit] or 0)) end
    end
  end
end

-- Count the outermost run, the first time that anything is charged to it.
local function count_run(payer)
  local run = load_run(payer.runs[#payer.runs])
  if not run or run.counted then return end
  local line = row('duly:costs:' .. payer.periods.day, run.name)
  run.counted = true
  add(line, (run.sample or run.shadow) and 'samples' or 'runs', 1)
  if not (run.slot or run.sample or run.shadow) then add(line, 'unscheduled', 1) end
end

-- Whether nothing is left that would settle a reservation.
local function is_dead(reservation)
  if reservation.kept_by and call('EXISTS', reservation.kept_by) == 1 then return false end
  local owner = load_entry(reservation.entry)
  if not reservation.kept_by then return not holds_claim(owner, reservation.executor, reservation.attempt) end
  return not (owner and is_live(owner) and not owner.run.ended)
end

-- End a reservation, and book `uses` in its place. Without them, its worst case stands.
-- Reservations are kept apart from their runs, which may be deleted first.
local function release(token, reservation, uses)
  hold_back(reservation, -1)
  call('HDEL', RESERVED, token)
  if not uses then return end
  book(reservation.payer, reservation.use, -1, true)
  for _, use in ipairs(uses) do book(reservation.payer, use, 1) end
  local run, field = load_run(reservation.payer.runs[1]), 'charge:' .. token
  local charge = run and get_table(run, field)
  if charge then
    charge.uses, charge.unsettled = uses, nil
    put(run, field, charge)
  end
end

-- The caller names the day, since only it knows the zone. The ledger's clock has the last word.
local function is_another_day(payer)
  return now < payer.from or now >= payer.to
end

local function write_spend_and_reply(reply)
  reply.accounts = {} -- for the worker's own copy; see spend_copy.py
  for key, fields in pairs(rows) do
    if string.find(key, '^duly:spend:') then reply.accounts[key] = fields end
    for field, value in pairs(fields) do call('HSET', key, field, cjson.encode(value)) end
    call('PEXPIRE', key, SPEND_KEPT)
  end
  return write_and_reply(reply)
end
-- luacheck: pop
