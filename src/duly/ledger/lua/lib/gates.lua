-- Admission. Locks, concurrency limits, rates and overlap are all gates: a name with `limit` places.
-- A rate's place frees itself `per` milliseconds after its step starts.
--
-- A step passes its gates one by one, keeps the places that it has, and waits in one line at a time.
-- All go in the order of the gates' ranks, so no two can hold each other up. (Taking all places or
-- none would send a whole line to and fro between two gates at every release.)

local admitted -- function(step), in nodes.lua: what follows once a waiting step has its places

local function gates_of(step)
  return step.gates or step.node.gates
end

local function by_rank(one, other)
  return one.rank < other.rank or (one.rank == other.rank and one.name < other.name)
end

local limits -- by step or flow: what the workers' code says now, as limits.lua has recorded it

local function limits_of(owner)
  if limits[owner] == nil then limits[owner] = cjson.decode(call('HGET', LIMITS, owner) or 'false') end
  return limits[owner]
end

-- Return a gate's number of places and its window, which may have changed since its run began.
local function size_of(gate, run)
  local kind, owner = string.match(gate.name, '^the (%a+) limit of (.*)$')
  local today = kind and not gate.own and limits_of(string.match(owner, '^(.-) for ') or owner)
  if today and today[kind] then return today[kind].limit, today[kind].per end
  -- A later run may come from newer code than the workers have.
  return today and run.created < today.since and math.huge or gate.limit, gate.per
end

local function has_place(gate, run)
  local places, limit, per = 'duly:gate:' .. gate.name, size_of(gate, run)
  if per then call('ZREMRANGEBYSCORE', places, '-inf', now) end
  if per ~= gate.per then call('ZREMRANGEBYSCORE', places, '(' .. now + per, '(inf') end -- of a longer window
  return call('ZCARD', places) < limit
end

local function is_open(gate, run)
  return has_place(gate, run) and call('EXISTS', 'duly:line:' .. gate.name) == 0
end

-- Look at a rate again when its oldest place frees itself, to serve its line or remove its key.
local function watch_rate(name)
  local first = call('ZRANGE', 'duly:gate:' .. name, 0, 0, 'WITHSCORES')
  if first[1] and first[2] ~= 'inf' then set_timer('gate ' .. name, tonumber(first[2])) end
end

local function next_gate(step)
  table.sort(gates_of(step), by_rank)
  return gates_of(step)[(step.passed or 0) + 1]
end

local function pass(step, gate)
  call('ZADD', 'duly:gate:' .. gate.name, 'inf', step.entry)
  step.passed = (step.passed or 0) + 1
  save(step)
end

-- Return true if the step holds all its places. If not, it now waits for the next one.
local function admit(step)
  local gate = next_gate(step)
  while gate do
    -- A job and its flow may name the same lock.
    local own = step.passed and call('ZSCORE', 'duly:gate:' .. gate.name, step.entry)
    if not own and not is_open(gate, step.run) then
      step.ticket, step.line = step.ticket or ticket(), 'duly:line:' .. gate.name
      park(step, 'gate', 'waiting for ' .. gate.name)
      call('ZADD', step.line, priority_of(step) * PRIORITY + step.ticket, step.entry)
      return false
    end
    pass(step, gate)
    gate = next_gate(step)
  end
  step.token = step.token or ticket() -- the fencing token: it only ever grows
  return true
end

-- Rates count from the start and not from the grant, or steps that queued would start in a burst.
local function start_rates(step)
  for _, gate in ipairs(gates_of(step)) do
    if gate.per then
      call('ZREM', 'duly:gate:' .. gate.name, step.entry)
      call('ZADD', 'duly:gate:' .. gate.name, now + select(2, size_of(gate, step.run)), step.token)
      watch_rate(gate.name)
    end
  end
end

local function serve_line(name)
  local line = 'duly:line:' .. name
  while budget > 0 do
    local entry = call('ZRANGE', line, 0, 0)[1]
    if not entry then return end
    local read, step = pcall(load_entry, entry) -- a damaged one must not fail the run that frees the gate
    step = read and step
    budget = budget - 3
    if step and step.line == line and live(step) then
      if not has_place(next_gate(step), step.run) then return end
      unpark(step)
      pass(step, next_gate(step))
      if admit(step) then admitted(step) end
    else
      call('ZREM', line, entry) -- its run is ending, and clears up the rest
    end
  end
  set_timer('gate ' .. name, now)
end

-- A step that has its places but no executor yet is listed with its run's waits, so that the end
-- of the run frees them without waiting for a worker to come by.
local function mark_granted(step, granted)
  if step.granted == granted then return end
  step.granted = granted
  tally(step.run, 'granted', granted and 1 or -1)
  call(granted and 'SADD' or 'SREM', 'duly:parked:' .. step.run.id, step.entry)
end

local function free_gates(step)
  if not step.passed then return end
  step.passed, step.token, step.ticket = nil, nil, nil
  mark_granted(step, nil)
  save(step)
  local freed = {}
  for _, gate in ipairs(gates_of(step)) do
    if call('ZREM', 'duly:gate:' .. gate.name, step.entry) == 1 then freed[#freed + 1] = gate end
  end
  for _, gate in ipairs(freed) do serve_line(gate.name) end
end
