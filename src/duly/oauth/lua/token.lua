-- Take or release the lock for refreshing an OAuth token, and store a new token.
--
-- request: login, holder (made by the caller)
--          lease           take the lock for so long
--          sealed, serial  store this unless a later one is there. It needs no lock: a sender that
--                          was slow may hold the only refresh token that still works
--          release         give up the lock
-- reply:   mine, whether the caller has the lock

local key = 'duly:token:' .. request.login
local stored = call('HMGET', key, 'holder', 'due', 'serial')
local mine = stored[1] == request.holder

if request.sealed and request.serial > (tonumber(stored[3]) or 0) then
  call('HSET', key, 'sealed', request.sealed, 'serial', request.serial)
end
if request.lease and (mine or (tonumber(stored[2]) or 0) <= now) then
  call('HSET', key, 'holder', request.holder, 'due', now + request.lease)
  mine = true
elseif request.release and mine then
  call('HDEL', key, 'holder', 'due')
  mine = false
end
return cjson.encode({ mine = mine })
