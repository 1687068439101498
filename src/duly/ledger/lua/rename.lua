-- Give a job a new name: its entry, pause, state, spend and open runs, and what plug-ins keep, all at once.
-- Its ended runs and past costs follow in later requests, of rename_history.lua.
--
-- request: old, new
--          spend  the keys of the periods' accounts
--          token  made by the caller, so that a resent request changes nothing
-- include: renaming

local old, new = request.old, request.new
if not call('SET', 'duly:receipt:' .. request.token, '', 'NX', 'PX', 600000) then return cjson.encode({}) end

-- A job that has already been running under the new name has the later facts, and keeps its own.
local rename = { old = old, new = new }
local is_in_use = call('HEXISTS', 'duly:definitions', new) == 1

function rename.field(key, before, after)
  local value = call('HGET', key, before or old)
  if value then call(is_in_use and 'HSETNX' or 'HSET', key, after or new, value) end
  call('HDEL', key, before or old)
end

function rename.counter(key, before, after)
  local count = call('HGET', key, before or old)
  if count then call('HINCRBY', key, after or new, count) end
  call('HDEL', key, before or old)
end

function rename.key(prefix)
  if call('EXISTS', prefix .. old) == 1 then call(is_in_use and 'RENAMENX' or 'RENAME', prefix .. old, prefix .. new) end
  call('UNLINK', prefix .. old)
end

function rename.notice(prefix, suffix)
  local before, after = prefix .. old .. (suffix or ''), prefix .. new .. (suffix or '')
  local text, at = call('HGET', 'duly:notices', before), call('ZSCORE', INBOX, 'notice ' .. before)
  if not text then return end
  call('ZUNIONSTORE', NOTICE_RUNS .. after, 2, NOTICE_RUNS .. after, NOTICE_RUNS .. before, 'AGGREGATE', 'MAX')
  clear_notice(before)
  local notice = cjson.decode(text)
  notice.name = new
  call('HSET', 'duly:notices', after, cjson.encode(notice))
  call('ZADD', INBOX, at or now, 'notice ' .. after)
end

local function rename_entry(prefix)
  local schedule = prefix .. ':schedule'
  local cursor = call('HEXISTS', 'duly:jobs', old) == 1 and call('ZSCORE', schedule, prefix .. old)
  if not cursor or call('HEXISTS', 'duly:jobs', new) == 1 or call('EXISTS', prefix .. old) == 0 then return end
  call('RENAME', prefix .. old, prefix .. new)
  call('ZREM', schedule, prefix .. old)
  call('ZADD', schedule, cursor, prefix .. new)
  rename.field('duly:jobs')
end

local formerly = former_names(new)
for name, at in pairs(former_names(old)) do
  formerly[name] = at
  if current_name(name) == old then call('HSET', 'duly:renamed', name, new) end
end
formerly[old], formerly[new] = now, nil
call('HSET', 'duly:formerly', new, cjson.encode(formerly))
call('HDEL', 'duly:formerly', old)
call('HSET', 'duly:renamed', old, new)
call('HDEL', 'duly:renamed', new)
call('RPUSH', 'duly:renames', cjson.encode({ old, new, now }))

rename_entry(call('HGET', META, 'beat_prefix') or '')
if call('SREM', 'duly:paused', old) == 1 then call('SADD', 'duly:paused', new) end
rename.field('duly:resumed')
rename.field('duly:definitions')
rename.key('duly:state:')
rename.key('duly:skips:')
for _, field in ipairs(call('HKEYS', 'duly:stagger')) do
  local name, clock = string.match(field, '^(%S+)( .*)$')
  if name == old then rename.field('duly:stagger', field, new .. clock) end
end
for _, key in ipairs(request.spend) do add_account(key, old, new) end
-- Each must find its state and its semaphores under its own name. Of a long backlog the oldest run first, and
-- the rest are the first part of its history to follow.
local open = call('ZINTER', 2, 'duly:runs:' .. old, OPEN)
for index = 1, math.min(#open, 2000) do rename_run(open[index], old, new) end
call_back('job_renamed', rename)
journal({ event = 'renamed', name = new, text = 'it was ' .. old })
return write_and_reply({})
