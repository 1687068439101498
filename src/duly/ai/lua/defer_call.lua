-- Say how a deferred call stands. If it is new and has a `body`, first add it to its group's open batch.
--
-- request: executor, entry, attempt, call (its id)
--          body, cap     the provider's own JSON, and the most tokens of its reply
--          group         what the calls of one batch have in common
--          batch, about  the id and the record of a new batch, in case one is needed
--          most_calls, most_bytes  of one batch
--          slack         how far from its own deadline that of a batch may be
-- reply:   DeferReply

local step, key = load_entry(request.entry), DEFERRED .. request.call
if not holds_claim(step, request.executor, request.attempt) or not is_live(step) then
  return cjson.encode({ stale = true })
end

local function takes_the_call(batch)
  return batch and not batch.closed
    and batch.calls < request.most_calls and batch.bytes + #request.body <= request.most_bytes
    and math.abs((batch.deadline or 0) - (request.about.deadline or 0)) <= request.slack
end

if request.body and call('EXISTS', key) == 0 then
  local open = BATCH .. 'open:' .. request.group
  local id = call('GET', open)
  local batch = id and load_batch(id)
  if not takes_the_call(batch) then
    id, batch = request.batch, request.about
    batch.opened, batch.calls, batch.bytes, batch.runs = now, 0, 0, 1
    call('SET', open, id, 'EX', 86400)
  end
  batch.calls, batch.bytes, batch.latest = batch.calls + 1, batch.bytes + #request.body, now
  batch.deadline = batch.deadline and math.min(batch.deadline, request.about.deadline)
  save_batch(id, batch)
  call('SADD', BATCH .. id .. ':calls', request.call)
  call('HSET', key, 'batch', id, 'entry', request.entry, 'cap', request.cap, 'body', request.body)
end

local id, cap, result = unpack(call('HMGET', key, 'batch', 'cap', 'result'))
if not id then return cjson.encode({}) end
if result then return cjson.encode({ result = result, cap = tonumber(cap) }) end
local run = 'duly.batch@' .. id .. '-' .. load_batch(id).runs
return cjson.encode({ batch = id, run = run, start = call('EXISTS', 'duly:run:' .. run) == 0 or nil })
