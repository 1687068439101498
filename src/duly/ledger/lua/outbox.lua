-- A delivery step's dealings with its channels: its place in their lines, and how far it has come.
--
-- request: executor, entry, attempt
--          join, leave  a channel whose line it enters, or is done with
--          report       {channel: its progress, as JSON}
-- reply:   stale, if the claim is no longer the caller's; or else
--          first (in the line that it joined), now, awake (until when), trial, and progress so far

local step = load_entry(request.entry)
if not holds(step, request.executor, request.attempt) or not live(step) then
  return cjson.encode({ stale = true })
end
local run, first = step.run, nil

-- A person's retry starts the count of tries anew. What was sent is known by its effects' keys.
if step.sends_of ~= run.generation then step.sends, step.sends_of = nil, run.generation end
for channel, progress in pairs(request.report or {}) do
  step.sends, run.delivery = step.sends or {}, run.delivery or {}
  step.sends[channel], run.delivery[channel] = progress, progress
  save(step)
end

if request.join then
  if not call('ZSCORE', 'duly:outbox:' .. request.join, step.entry) then
    call('ZADD', 'duly:outbox:' .. request.join, ticket(), step.entry)
    call('SADD', 'duly:outboxes', request.join)
  end
  local head, dropped = first_in(request.join)
  first = head == step
  if head and dropped and not first then wake(head) end
elseif request.leave and call('ZREM', 'duly:outbox:' .. request.leave, step.entry) == 1 then
  local head = first_in(request.leave)
  if head then wake(head) end
end

return conclude({
  first = first, now = now, awake = tonumber(call('HGET', META, 'awake')),
  trial = run.shadow or run.sample and true, progress = step.sends,
})
