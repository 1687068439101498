-- The start of every request. The files before this one are defined once, so all that they keep
-- for one request is set here. A request that failed halfway leaves nothing to the next.

local function open(text)
  request = cjson.decode(text)
  now, microseconds = request.now, 0
  if not now then
    local time = call('TIME')
    now, microseconds = time[1] * 1000 + math.floor(time[2] / 1000), time[2] % 1000
  end
  budget, runs, changed, closed, fresh, stirred, limits, soonest = 1000, {}, {}, {}, {}, {}, {}, nil
  check_numbers(request, request.commits or request.events) -- those are checked one by one
  if not request.stored then return end
  -- A full server refuses the values that are sent ahead of a transition, and may still run that.
  for _, field in ipairs(request.stored) do
    if call('HEXISTS', field[1], field[2]) == 0 then error({ err = 'OOM a value was not stored' }) end
  end
end
