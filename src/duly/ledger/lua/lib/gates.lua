-- Admission. Locks, concurrency limits, rates and overlap are all gates: a name with `limit` places.
-- A rate's place frees itself `per` milliseconds after its step starts.
--
-- A step takes a place at all of its gates or at none, so no two steps can hold each other up.
-- It waits in the line of the first gate that stops it, in the order of its ticket.

local admitted -- function(step), in graph.lua: what follows once a waiting step has its places

local function gates_of(step)
  return step.gates or step.node.gates
end

local function first_closed(step, own_line)
  for _, gate in ipairs(gates_of(step)) do
    local places, line = 'duly:gate:' .. gate.name, 'duly:line:' .. gate.name
    if gate.per then call('ZREMRANGEBYSCORE', places, '-inf', now) end
    if call('ZCARD', places) >= gate.limit or (line ~= own_line and call('EXISTS', line) == 1) then
      return gate
    end
  end
end

local function watch_rate(name)
  local first = call('ZRANGE', 'duly:gate:' .. name, 0, 0, 'WITHSCORES')
  if first[1] and first[2] ~= 'inf' then set_timer('gate ' .. name, tonumber(first[2])) end
end

local function wait_at(step, gate)
  step.ticket = step.ticket or ticket()
  park(step, 'gate', 'waiting for ' .. gate.name)
  step.line = 'duly:line:' .. gate.name
  call('ZADD', step.line, priority_of(step) * PRIORITY + step.ticket, step.entry)
  if gate.per then watch_rate(gate.name) end
end

local function grant(step)
  step.token = ticket() -- the fencing token: it only ever grows
  for _, gate in ipairs(gates_of(step)) do
    call('ZADD', 'duly:gate:' .. gate.name, 'inf', step.entry)
  end
  save(step)
end

-- Return true if the step holds its places. If not, it now waits for them.
local function admit(step)
  if step.token then return true end
  local gate = first_closed(step)
  if gate then wait_at(step, gate) else grant(step) end
  return not gate
end

-- Rates count from the start and not from the grant, or steps that queued would start in a burst.
local function start_rates(step)
  for _, gate in ipairs(gates_of(step)) do
    if gate.per then
      call('ZREM', 'duly:gate:' .. gate.name, step.entry)
      call('ZADD', 'duly:gate:' .. gate.name, now + gate.per, step.token)
      if call('EXISTS', 'duly:line:' .. gate.name) == 1 then watch_rate(gate.name) end
    end
  end
end

local function serve_line(name)
  local line = 'duly:line:' .. name
  while budget > 0 do
    local entry = call('ZRANGE', line, 0, 0)[1]
    if not entry then return end
    budget = budget - 3
    local step = load_entry(entry)
    if step and step.line == line and live(step) then
      local gate = first_closed(step, line)
      if gate and gate.name == name then return gate.per and watch_rate(name) end
      unpark(step)
      if gate then
        wait_at(step, gate)
      else
        grant(step)
        admitted(step)
      end
    else
      call('ZREM', line, entry)
    end
  end
  set_timer('gate ' .. name, now)
end

local function free_gates(step)
  if not step.token then return end
  step.token, step.ticket = nil, nil
  save(step)
  for _, gate in ipairs(gates_of(step)) do
    call('ZREM', 'duly:gate:' .. gate.name, step.entry)
  end
  for _, gate in ipairs(gates_of(step)) do
    serve_line(gate.name)
  end
end
