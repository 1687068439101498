-- Moving runs and accounts from one name of a job to another.

local function move_member(from, to, member)
  local score = call('ZSCORE', from, member)
  if not score then return false end
  call('ZADD', to, score, member)
  return call('ZREM', from, member)
end

-- The step "start" holds a run's permits, or waits for them, and has a copy of its semaphores.
local function rename_permits(step, old, new)
  for before, after in pairs(set_name({ name = old, semaphores = step.semaphores }, new)) do
    move_member('duly:semaphore:' .. before, 'duly:semaphore:' .. after, step.entry)
    if move_member('duly:waitlist:' .. before, 'duly:waitlist:' .. after, step.entry) then
      step.wait_list = 'duly:waitlist:' .. after
      set_timer('semaphore ' .. after, now)
    end
  end
  save(step)
end

local function rename_run(id, old, new)
  move_member('duly:runs:' .. old, 'duly:runs:' .. new, id)
  move_member('duly:ranges:' .. old, 'duly:ranges:' .. new, id)
  pcall(function() -- a damaged record must not hold up the others
    local run = load_run(id)
    local step = run.semaphores and load_step(run, 'start')
    if step and step.semaphores then rename_permits(step, old, new) end
    set_name(run, new)
    put(run, 'run', run)
  end)
end

local function add_account(key, from, to)
  local text = call('HGET', key, from)
  if not text then return end
  local account = cjson.decode(call('HGET', key, to) or '{}')
  for counter, amount in pairs(cjson.decode(text)) do
    -- What the owner has been told of is a level, and not a total.
    local is_total = not string.find(counter, '^told_')
    account[counter] = is_total and (account[counter] or 0) + amount or amount
  end
  call('HSET', key, to, cjson.encode(account))
  call('HDEL', key, from)
end
