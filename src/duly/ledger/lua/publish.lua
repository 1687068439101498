-- Store jobs as RedBeat entries. A job keeps its cursor for as long as it keeps its clock.
--
-- request: schedule (RedBeat's sorted set), and entries, each with name and key, and either
--            remove = true, or
--            parts, definition, version, clock (its schedule as text) and first (its next slot)
-- include: clock

-- An entry keeps its graphs in the ledger. One that has been damaged only fails to let them go.
local function use_entry(definition, change)
  local read, template = pcall(function() return cjson.decode(definition).options.duly.run end)
  if read and template then use_graphs(template, change) end
end

for _, entry in ipairs(request.entries) do
  if entry.remove then
    use_entry(call('HGET', entry.key, 'definition'), -1)
    call('HDEL', 'duly:jobs', entry.name)
    call('ZREM', request.schedule, entry.key)
    call('DEL', entry.key)
  else
    local version, clock = unpack(call('HMGET', entry.key, 'version', 'clock'))
    if clock ~= entry.clock or (tonumber(call('ZSCORE', request.schedule, entry.key)) or -1) < 0 then
      call('ZADD', request.schedule, entry.first, entry.key)
    end
    call('HSET', 'duly:jobs', entry.name, entry.parts)
    if version ~= entry.version then
      use_entry(entry.definition, 1)
      use_entry(call('HGET', entry.key, 'definition'), -1)
      call('HSET', entry.key, 'definition', entry.definition, 'version', entry.version, 'clock', entry.clock)
    end
  end
end
note_scheduled(now)
return cjson.encode({})
