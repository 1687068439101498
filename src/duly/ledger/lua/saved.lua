-- Note that history has these runs, except those that have changed since they were read.
--
-- request: ids
--          scores  theirs in duly:unsaved, when they were read
--          ends    when each had ended, or false for one that was not written
-- reply:   SavedReply

local done, written, saved = {}, {}, {}
for index, score in ipairs(call('ZMSCORE', 'duly:unsaved', unpack(request.ids))) do
  local id, ended = request.ids[index], request.ends[index]
  if score == request.scores[index] then
    done[#done + 1] = id
    if ended then written[#written + 1], saved[#saved + 1], saved[#saved + 2] = id, ended, id end
  end
end
call_with('ZREM', 'duly:unsaved', done)
call_with('ZREM', RUNS, written)
call_with('ZADD', 'duly:saved', saved)
call('HSET', META, 'saved', now)
return cjson.encode({ alerted = call('HEXISTS', 'duly:notices', 'history') == 1 })
