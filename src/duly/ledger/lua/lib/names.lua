-- Jobs that have been renamed; see ../rename.lua. A run keeps its id, which may start with a former name.

-- Return the names that a job has had, each with when it lost it.
local function former_names(name)
  return cjson.decode(call('HGET', 'duly:formerly', name) or '{}')
end

local function current_name(name)
  return call('HGET', 'duly:renamed', name) or name
end

-- Give a run, or the template of one, its job's new name. Return its semaphores' new names, by their old.
local function set_name(run, new)
  local renamed = {}
  for _, semaphore in ipairs(run.semaphores or {}) do
    local old = semaphore.kind .. ':' .. run.name
    local is_of_job = semaphore.kind == 'overlap' or semaphore.kind == 'order'
    if is_of_job and string.match(semaphore.name, '^[^|]*') == old then
      renamed[semaphore.name] = semaphore.kind .. ':' .. new .. string.sub(semaphore.name, #old + 1)
      semaphore.name = renamed[semaphore.name]
    end
  end
  run.name = new
  return renamed
end

-- Return what follows the job's name in a run's id, if the id has that form.
local function id_suffix(run)
  local name, suffix = string.match(run.id, '^([^@]*)@(.*)$')
  return name and (name == run.name or former_names(run.name)[name]) and suffix or nil
end

-- Bring a run that is about to be recorded up to date, since its template may be older than a rename.
-- Return whether it has been recorded already, under any of its job's names.
local function is_recorded(spec)
  if load_run(spec.id) or slot_is_archived(spec) then return true end
  local name, suffix = current_name(spec.name), string.match(spec.id, '@(.*)$')
  if name ~= spec.name then
    set_name(spec, name)
    spec.id = name .. '@' .. suffix
    if load_run(spec.id) or slot_is_archived(spec) then return true end
  end
  for former, at in pairs(former_names(name)) do
    local then_named = { id = former .. '@' .. suffix, name = former, slot = spec.slot }
    local run = load_run(then_named.id)
    if run and run.created <= at then return true end
    if (spec.slot or 0) * 1000 <= at and slot_is_archived(then_named) then return true end
  end
  return false
end
