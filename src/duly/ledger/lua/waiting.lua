-- List a page of the steps that wait for a worker, a timer or a permit. With `purge`, cancel their runs.
--
-- request: key     a ready queue, a wait list or the timers
--          offset
--          queues  the Celery queues whose steps are wanted, as a set
--          purge   the reason
-- reply:   WaitingReply

local PAGE = 100
local ready_queue, found = string.match(request.key, '^duly:ready:(.*)'), {}

local function look_at(step)
  if not step or not is_live(step) then return end
  if not (ready_queue and step.enqueued or step.wait == 'timer' or step.wait == 'semaphore') then return end
  local node = step.node == START and node_of(step.run.graph, '0') or step.node
  local queue, name = string.match(node.ready_queue or node.branch_queue or '', '^([^|]*)|(.*)')
  if not request.queues[queue or ''] or (request.purge and step.cleanup) then return end
  found[#found + 1] = { run = step.run.id, address = step.address, name = name, queue = queue, due = step.due }
  if not request.purge then return end
  -- As in Celery, nobody is told of a durable app's task that is purged.
  step.run.graceful, step.run.reported = true, step.run.delivery_tag and true
  stop_run(step.run, 'cancelled', request.purge)
end

local entries, offset = call('ZRANGE', request.key, request.offset, request.offset + PAGE - 1), request.offset
for _, entry in ipairs(entries) do
  local _, step = pcall(load_entry, entry) -- a timer may be no step's
  step = type(step) == 'table' and step or nil
  if step then isolated(step.run.id, look_at, step) end
  if request.purge and ready_queue and step and not is_live(step) then
    isolated(step.run.id, take_ready, step, ready_queue)
    call('ZREM', request.key, entry)
    touched_queues[ready_queue] = true
  end
end
-- Cancelling one run may have removed several entries.
for _, entry in ipairs(entries) do
  if call('ZSCORE', request.key, entry) then offset = offset + 1 end
end
if request.purge then
  flush_ready_queues()
  backlog.show() -- so that Celery, which purges next, does not count placeholders
end
return write_and_reply({ steps = found, offset = #entries == PAGE and offset or nil })
