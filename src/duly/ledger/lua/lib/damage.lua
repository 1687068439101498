-- Errors in the ledger's own work, such as a damaged record. Redis keeps the writes of a script that raises.
-- So a script that serves many runs does each one's part through isolated(), where an error fails only that run.
--
-- exports: fail_damaged_run, isolated, run_in

local function ledger_error(why)
  return make_error('duly.errors', 'LedgerFault', 'The ledger could not go on with this run: ' .. why)
end

local BUSY_WITH = { 'running', 'enqueued', 'parked', 'granted', 'asking', 'failures', 'cleanups', 'cleaning', 'rewinding', 'clearing_waits' }

-- End a run without reading its steps. Their permits and queue entries are dropped when next met.
local function force_close(run)
  for _, field in ipairs(BUSY_WITH) do run[field] = nil end
  put(run, 'run', run)
  call('DEL', 'duly:parked:' .. run.id)
  call('SREM', CANCELLING, run.id)
  if run.ended then return end
  if run.ending ~= 'cancelled' and run.error then run.ending = 'failed' end
  pcall(close_run, run)
end

-- Fail a run, with its undo steps if they can still be run, and tell its owner.
local function fail_damaged_run(id, why)
  local read, run = pcall(load_run, id)
  local notice = { kind = 'alert', name = 'ledger', text = 'run ' .. id .. ' cannot go on: ' .. why }
  if not read or not run then
    call('ZREM', OPEN, id)
  elseif not run.ended then
    notice.name, notice.run, notice.text = run.name, id, 'the ledger had to fail a run'
    run.error = ledger_error(why)
    if run.ending or not pcall(stop_run, run, 'failed') then force_close(run) end
  end
  notify('damaged:' .. id, notice)
end

-- Return whether `work` went through, and what it returned.
local function isolated(id, work, ...)
  local done, result = pcall(work, ...)
  if not done then fail_damaged_run(id, message_of(result)) end
  return done, result
end

local function run_in(entry)
  return string.match(entry, '^%S+ (.*)$') or entry
end
