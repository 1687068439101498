-- Suspend quiet hours, and start each channel's held messages on their way.
--
-- request: length (milliseconds)
-- reply:   AwakeReply

call('HSET', META, 'awake', now + request.length)
local waiting = 0
for _, channel in ipairs(call('SMEMBERS', 'duly:outboxes')) do
  local head = first_in(channel)
  if head then wake(head) end
  waiting = waiting + call('ZCARD', 'duly:outbox:' .. channel)
end
return write_and_reply({ ends = now + request.length, waiting = waiting })
