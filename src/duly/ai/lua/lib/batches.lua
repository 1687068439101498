-- Deferred model calls, and the batches that they are gathered into. batches/store.py lists the keys.

local BATCH, DEFERRED = 'duly:batch:', 'duly:deferred:'

local function load_batch(id)
  local text = call('GET', BATCH .. id)
  return text and cjson.decode(text)
end

local function save_batch(id, batch)
  call('SET', BATCH .. id, cjson.encode(batch))
end

local function wake_caller(entry)
  local step = load_entry(entry)
  if step and step.claimed then
    step.woken = true -- it may be about to snooze
    save(step)
  elseif step and step.wait == 'timer' then
    set_timer(entry, now)
  end
end

-- If a batch's run ends before the batch does, a waiting call starts another, to collect what is paid for.
-- To cancel that run is to stop waiting, as at a deadline.
on('run_ended', function(run)
  local id = run.name == 'duly.batch' and string.match(run.id, '@(%x+)%-')
  local batch = id and load_batch(id)
  if not batch then return end
  batch.runs = batch.runs + 1
  if run.state == 'cancelled' then
    batch.deadline = now
    for _, member in ipairs(call('SRANDMEMBER', BATCH .. id .. ':calls', 100)) do
      wake_caller(call('HGET', DEFERRED .. member, 'entry'))
    end
  end
  save_batch(id, batch)
end)
