-- What a run depends on outside its own hash: its graph's count of users, the marks of archived slots, and the
-- pause after a restore.

-- Count the runs and published jobs that use a graph. After its last user it stays for a minute, since
-- a worker may have just seen that it is stored, and be about to use it.
local function use_graph(graph, change)
  local key = 'duly:graph:' .. graph
  local users = call('HINCRBY', key, 'users', change)
  if users <= 0 then
    call('HDEL', key, 'users')
    call('PEXPIRE', key, 60000)
  elseif users == 1 and change > 0 then
    call('PERSIST', key)
  end
end

local function use_graphs(spec, change)
  if spec.graph then use_graph(spec.graph, change) end
  if not spec.followers then return end
  for _, follower in ipairs(spec.followers) do use_graphs(follower, change) end
end

-- A bit for each second, so that a month of a frequent job's slots takes a few hundred kilobytes.
local function slot_bit(name, slot)
  return 'duly:slots:' .. name .. ':' .. math.floor(slot / 8192), slot % 8192
end

-- A child has its parent's slot, but is not that slot's run.
local function is_slot(run)
  return run.slot and string.match(run.id, '@[%d-]+T[%d:]+Z$')
end

local function slot_is_archived(spec)
  return is_slot(spec) and call('GETBIT', slot_bit(spec.name, spec.slot)) == 1
end

-- After `duly restore`, nothing that might repeat is done until a person approves it in the inbox.
local function held_since_restore()
  return call('HEXISTS', 'duly:notices', 'restored') == 1
end
