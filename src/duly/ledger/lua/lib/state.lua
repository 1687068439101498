-- What a job or flow keeps between runs. A run stages its changes, and saves them if it succeeds.
--
-- A change that was worked out from a key's value is good only while the key still has that value.
-- Otherwise the run would silently undo what another has done meanwhile, so it fails instead.
--
-- exports: state_conflict, stage_state, outdated_state, unstage_state, save_state

local function saved_state(run, name)
  return call('HGET', 'duly:state:' .. run.name, name) or ''
end

local function state_conflict(name)
  return make_error('duly.errors', 'StateConflict', "The state '" .. name .. "' was changed by another run or "
    .. 'step after this one had read it. `duly retry` starts again from its new value. To have them take '
    .. 'turns, give the flow concurrency=1, and an each() limit=1.')
end

-- `read` has the SHA-1 of what the step saw of each key that it then changed. Return any error.
local function stage_state(step, changes, read)
  local run = step.run
  local staged, bases = get_table(run, 'staged') or {}, get_table(run, 'staged:read') or {}
  for name, digest in pairs(read or {}) do
    if redis.sha1hex(staged[name] or saved_state(run, name)) ~= digest then return state_conflict(name) end
  end
  for name, value in pairs(changes) do
    if read and read[name] and not staged[name] then bases[name] = { digest = read[name], steps = {} } end
    if bases[name] then bases[name].steps[step.node.name] = true end
    staged[name] = value
  end
  run.staged = true
  put(run, 'staged', staged)
  if next(bases) then put(run, 'staged:read', bases) end
end

local function saves_state(run)
  return run.staged and not run.sample and not run.shadow
end

-- Return a key that has changed since the run read it.
local function outdated_state(run)
  if not saves_state(run) then return end
  for name, base in pairs(get_table(run, 'staged:read') or {}) do
    if redis.sha1hex(saved_state(run, name)) ~= base.digest then return name end
  end
end

-- For a retry: drop what was worked out from the state, and add the steps that did so to `redo`.
local function unstage_state(run, redo)
  local staged = get_table(run, 'staged')
  for name, base in pairs(get_table(run, 'staged:read')) do
    staged[name] = nil
    for step in pairs(base.steps) do redo[step] = true end
  end
  put(run, 'staged', staged)
  put(run, 'staged:read', '{}')
  return redo
end

local function save_state(run)
  if not saves_state(run) then return end
  for name, value in pairs(get_table(run, 'staged')) do
    local key = 'duly:state:' .. run.name
    if value == '' then call('HDEL', key, name) else call('HSET', key, name, value) end
  end
  run.staged = nil -- or a later retry would write them over newer ones
  put(run, 'staged', '{}')
  if get(run, 'staged:read') then put(run, 'staged:read', '{}') end
end
