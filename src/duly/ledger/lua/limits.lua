-- Record the concurrency and rate limits in a worker's code, so that runs which are already queued obey them.
--
-- request: limits, {a step's or a flow's name: {concurrency, rate: its semaphore, if it has one}}

for owner, semaphores in pairs(request.limits) do
  semaphores.since = now
  call('HSET', LIMITS, owner, cjson.encode(semaphores))
  for _, kind in ipairs({ 'concurrency', 'rate' }) do
    -- Grant any new permits now. A keyed limit's wait lists get them at the next release, or from repair.lua.
    local name = kind .. ':' .. owner
    if call('EXISTS', 'duly:waitlist:' .. name) == 1 then set_timer('semaphore ' .. name, now) end
  end
end
return write_and_reply({})
