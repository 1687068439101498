-- A delivery step joins or leaves a channel's outbox, or records its progress.
--
-- request: executor, entry, attempt
--          join, leave  a channel whose outbox it enters, or is done with
--          gather, digested  see OutboxChange
--          report       {channel: its progress, as JSON}
-- reply:   OutboxReply

local step = load_entry(request.entry)
if not holds_claim(step, request.executor, request.attempt) or not is_live(step) then
  return cjson.encode({ stale = true })
end
local run, first, held, in_digest = step.run, nil, nil, nil

-- A person's retry starts the count of tries anew. What was sent is known by its effects' keys.
if step.sends_of ~= run.generation then step.sends, step.in_digest, step.sends_of = nil, nil, run.generation end
for channel, progress in pairs(request.report or {}) do
  step.sends, run.delivery = step.sends or {}, run.delivery or {}
  step.sends[channel], run.delivery[channel] = progress, progress
  save(step)
end

-- The outbox is named after its channel, with a suffix if it is that of the alerts.
local function is_held(other, outbox)
  local progress = (other.sends or {})[(string.gsub(outbox, ' duly%.alert$', ''))]
  return progress and cjson.decode(progress).held
end

for _, entry in ipairs(request.digested or {}) do
  local other = call('ZREM', 'duly:outbox:' .. request.leave, entry) == 1 and load_entry(entry)
  if other then
    other.in_digest = other.in_digest or {}
    other.in_digest[request.leave] = true
    save(other)
    wake(other)
  end
end

if request.join and (step.in_digest or {})[request.join] then
  in_digest = true
elseif request.join then
  if not call('ZSCORE', 'duly:outbox:' .. request.join, step.entry) then
    call('ZADD', 'duly:outbox:' .. request.join, next_sequence(), step.entry)
    call('SADD', 'duly:outboxes', request.join)
  end
  local head, dropped = first_in(request.join)
  first = head == step
  if head and dropped and not first then wake(head) end
  held = first and request.gather and {} or nil
  for _, entry in ipairs(held and call('ZRANGE', 'duly:outbox:' .. request.join, 1, 99) or {}) do
    local other = load_entry(entry)
    if other and is_live(other) then
      if not is_held(other, request.join) then break end -- or the digest would overtake that one
      held[#held + 1] = entry
    end
  end
elseif request.leave and call('ZREM', 'duly:outbox:' .. request.leave, step.entry) == 1 then
  local head = first_in(request.leave)
  if head then wake(head) end
end

return write_and_reply({
  first = first, held = held, in_digest = in_digest, now = now, awake = tonumber(call('HGET', META, 'awake')),
  trial = (run.shadow or run.sample) and true, progress = step.sends,
})
