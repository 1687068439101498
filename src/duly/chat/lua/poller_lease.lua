-- Take or renew the right to be the one process that receives a bot's updates.
--
-- request: bot, holder, length (milliseconds)
-- reply:   mine

local key = 'duly:chat:poller:' .. request.bot
local mine = (call('GET', key) or request.holder) == request.holder
if mine then call('SET', key, request.holder, 'PX', request.length) end
return cjson.encode({ mine = mine })
