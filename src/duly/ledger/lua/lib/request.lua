-- The start of every request. The other files in lib/ are defined only once, so all the state that they keep
-- for one request is reset here. That way a request which failed halfway leaves nothing to the next.

local function begin_request(text)
  request = cjson.decode(text)
  now, microseconds = request.now, 0
  if not now then
    local time = call('TIME')
    now, microseconds = time[1] * 1000 + math.floor(time[2] / 1000), time[2] % 1000
  end
  work_left, runs, changed, closed, newly_ready, touched_queues, limits, earliest_timer = 1000, {}, {}, {}, {}, {}, {}, nil
  check_numbers(request, request.commits or request.events) -- those are checked one by one
  if not request.stored then return end
  -- A full server may refuse the large values that were sent ahead of this script, and still run the script.
  for _, field in ipairs(request.stored) do
    if call('HEXISTS', field[1], field[2]) == 0 then error({ err = 'OOM a value was not stored' }) end
  end
end
