-- Store, replace or remove a dynamic job. dynamic.py lists the keys.
--
-- request: name
--          options  as JSON; without them, the job is removed
--          after    the job that it runs after, if any
--          most     how many jobs there may be
--          token    names this request, so that it can be sent again
-- reply:   PutReply
-- memory:  refused when full

local JOBS, FOLLOWERS, name = 'duly:dynamic', 'duly:dynamic:after:', request.name
local old = cjson.decode(call('HGET', JOBS, name) or '{}')

local function reply(outcome, other)
  return cjson.encode({ outcome = outcome, other = other })
end

if old.options == request.options then
  return reply(call('GET', 'duly:receipt:' .. request.token) or 'unchanged')
elseif request.options then
  -- The scheduler may have files that the caller has not. identity.py has the form of this record.
  local in_file = cjson.decode(call('HGET', 'duly:definitions', name) or '[]')
  if not old.options and in_file[3] and type(in_file[4]) ~= 'number' then return reply('in a file', in_file[3]) end
  if not old.options and call('HLEN', JOBS) >= request.most then return reply('too many') end
  if request.after and call('HEXISTS', JOBS, request.after) == 0 then return reply('follows nothing') end
  local row = { options = request.options, after = request.after, since = now, token = request.token }
  call('HSET', JOBS, name, cjson.encode(row))
  call('HDEL', 'duly:renamed', name) -- a job that once had the name has no claim to this one's runs
  if not old.options then call('SREM', 'duly:paused', name) end
else
  local follower = call('SRANDMEMBER', FOLLOWERS .. name)
  if follower then return reply('followed', follower) end
  call('HDEL', JOBS, name)
  call('SREM', 'duly:paused', name)
  -- A scheduler deletes its entry in a moment. No slot may fire until then.
  local prefix = call('HGET', META, 'beat_prefix')
  if prefix then call('ZREM', prefix .. ':schedule', prefix .. name) end
  call('SET', 'duly:receipt:' .. request.token, 'changed', 'PX', 60000)
end
if old.after then call('SREM', FOLLOWERS .. old.after, name) end
if request.after then call('SADD', FOLLOWERS .. request.after, name) end
call('XADD', 'duly:dynamic:changes', 'MAXLEN', '~', 10000, '*', 'name', name)
return reply('changed')
