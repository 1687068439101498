-- Steps that are tied to a host wait in lanes of that host's own. This settles those that nobody
-- serves: a step that only prefers the host goes to any other, and the rest fail after a wait.

local LOST = 'duly:lost'

local function is_served(lane)
  for _, executor in ipairs(call('ZRANGE', LEASES, 0, -1)) do
    if call('ZSCORE', 'duly:knows:' .. executor, lane) then return true end
  end
end

local function strand(step)
  local message = step.node.name .. ' must run on ' .. step.host .. ', where its run has its files, '
    .. 'and no worker there has served it for ' .. math.ceil(step.run.host_wait / 1000) .. 's. '
    .. '`duly retry` does the work again on another host.'
  step.run.stranded = true
  fail(step, fault('celery.exceptions', 'WorkerLostError', message))
end

-- Return true if the entry leaves its lane.
local function settle_lost(step, lane, waited)
  if not step or not step.listed or lane_of(step) ~= lane then return true end
  if not live(step) then
    take(step, lane)
  elseif step.node.host == 'preferred' then
    step.host, fresh[#fresh + 1] = nil, step
    save(step)
  elseif waited >= step.run.host_wait then
    unlist(step)
    free_gates(step)
    strand(step)
    review(step.run)
  else
    return false
  end
  return true
end

-- After an outage, every host gets its whole wait again.
local function look_for_hosts(after_outage)
  local noted, since = call('HGETALL', LOST), {}
  for index = 1, after_outage and 0 or #noted, 2 do since[noted[index]] = noted[index + 1] end
  if #noted > 0 then call('DEL', LOST) end
  for _, lane in ipairs(call('ZRANGE', LANES, 0, -1)) do
    if (string.find(lane, '^@') or string.find(lane, '^alone|@')) and not is_served(lane) then
      local key, lost = 'duly:lane:' .. lane, tonumber(since[lane]) or now
      call('HSET', LOST, lane, lost)
      for _, entry in ipairs(call('ZRANGE', key, 0, 49)) do
        if budget <= 0 then break end
        budget = budget - 2
        local done, leaves = isolated(run_in(entry), function() return settle_lost(load_entry(entry), lane, now - lost) end)
        if leaves or not done then call('ZREM', key, entry) end
      end
      stirred[lane] = true
    end
  end
end
