-- Record the concurrency and rate limits that a worker's code has, for the runs that began under others.
--
-- request: limits, {a step's or a flow's name: {concurrency, rate: its gate, if it has one}}

for owner, gates in pairs(request.limits) do
  gates.since = now
  call('HSET', LIMITS, owner, cjson.encode(gates))
  for _, kind in ipairs({ 'concurrency', 'rate' }) do
    -- A wait list for one key of many is served at its next release, or by repair.lua.
    local name = 'the ' .. kind .. ' limit of ' .. owner
    if call('EXISTS', 'duly:line:' .. name) == 1 then set_timer('gate ' .. name, now) end
  end
end
return conclude({})
