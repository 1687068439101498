-- Take some calls out of a batch: settle their reservations, keep their results, and wake their steps.
-- There is no fence: what the provider has answered is the truth.
--
-- request: batch, keep (milliseconds)
--          calls  each with its id, and
--                 uses    what it cost, which may be nothing; without it, the worst case stands
--                 result  for its step; without it the call is forgotten, and may be deferred again
-- reply:   SpendReply
-- include: accounts

local members = BATCH .. request.batch .. ':calls'
for _, finished in ipairs(request.calls) do
  if call('SREM', members, finished.id) == 1 then
    local key = DEFERRED .. finished.id
    local entry, reservation = call('HGET', key, 'entry'), call('HGET', RESERVED, key)
    if reservation then release(key, cjson.decode(reservation), finished.uses) end
    if finished.result and call('HSTRLEN', key, 'body') > 0 then -- else its run has been erased
      call('HSET', key, 'result', finished.result)
      call('HDEL', key, 'body')
      call('PEXPIRE', key, request.keep)
    else
      call('DEL', key)
    end
    wake_caller(entry)
  end
end
if call('EXISTS', members) == 0 then
  call('DEL', BATCH .. request.batch)
  wake_snoozed() -- some may wait for the room that it had in their budgets
end
return write_spend_and_reply({})
