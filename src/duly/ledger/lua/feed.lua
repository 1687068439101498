-- Take or give up the turn to read a feed. With one reader at a time, events leave it in order.
--
-- request: key, holder (made by the caller)
--          lease, most  take the turn for so long, and read so many events
--          through      without a lease: drop the events up to this id, and give up the turn
-- reply:   FeedReply

local turn = request.key .. ':turn'
local holder = call('GET', turn)
local entries = {}

if request.lease and (not holder or holder == request.holder) then
  entries = call('XRANGE', request.key, '-', '+', 'COUNT', request.most)
  if #entries > 0 then call('SET', turn, request.holder, 'PX', request.lease) end
elseif not request.lease then
  if request.through then
    call('XTRIM', request.key, 'MINID', request.through)
    call('XDEL', request.key, request.through)
  end
  if holder == request.holder then call('DEL', turn) end
end
return cjson.encode({ entries = entries })
