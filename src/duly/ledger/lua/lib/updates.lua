-- Stores what a step tells those who stream its run. updates.py has the form of the fields, and reads them.
--
-- exports: add_updates

local MOST, MOST_BYTES, MOST_PROGRESS = 10000, 4 * 2 ^ 20, 50 -- that a run keeps
local GENERATIONS = 10 -- of parents that get the updates of a child run

local function append(run, text)
  local stored = '[' .. (run.progressed or 0) .. ',' .. text .. ']'
  run.updates, run.update_bytes = (run.updates or 0) + 1, (run.update_bytes or 0) + #stored
  call('HSET', run.key, 'update:' .. run.updates, stored)
  while run.updates - (run.trimmed or 0) > MOST or run.update_bytes > MOST_BYTES and run.trimmed ~= run.updates do
    run.trimmed = (run.trimmed or 0) + 1
    run.update_bytes = run.update_bytes - call('HSTRLEN', run.key, 'update:' .. run.trimmed)
    call('HDEL', run.key, 'update:' .. run.trimmed)
  end
end

-- A step's progress replaces its last one, so that a long step's does not push the other updates out.
local function set_progress(run, entry, text)
  local all = get_table(run, 'update:progress') or {}
  for index, other in ipairs(all) do
    if other[1] == entry then
      table.remove(all, index)
      break
    end
  end
  if #all >= MOST_PROGRESS then table.remove(all, 1) end
  run.progressed = (run.progressed or 0) + 1
  all[#all + 1] = { entry, run.updates or 0, run.progressed, text }
  put(run, 'update:progress', all)
end

local function add_updates(step, commit)
  -- They are numbered within their attempt, so that a commit which is sent again adds none.
  local known = step.updates and step.updates[1] == step.attempt and step.updates[2] or 0
  local updates, run = commit.updates, step.run
  if known >= commit.first_update + #updates then return end
  step.updates = { step.attempt, commit.first_update + #updates }
  for _ = 0, GENERATIONS do
    if not run or run.ended then return end
    for index = math.max(1, known - commit.first_update + 1), #updates do
      local text = updates[index]
      if string.find(text, '^{"kind":"progress"') then set_progress(run, step.entry, text) else append(run, text) end
    end
    put(run, 'run', run)
    call('PUBLISH', (request.db and 'duly:updates/' .. request.db .. ':' or 'duly:updates:') .. run.id, '')
    run = run.parent and load_run(run_in(run.parent))
  end
end
