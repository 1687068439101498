-- Find runs for the archive among the oldest.
--
-- A run is read and retried together with its family, so history must not be dealt out among the
-- disks of whichever schedulers lead. The first place to archive keeps that job while it asks.
--
-- request: before  only runs that had ended by then
--          after   where the last page ended, as a score of duly:created; none to start
--          most
--          place   the caller's host and folder, and whether that is `writable`, as far as it knows
-- reply:   PickReply
-- include: archiving

local picked, faults = {}, {}
local place, tended = unpack(call('HMGET', META, 'archive', 'tended'))
local silence = now - (tonumber(tended) or 0)
-- The shorter the runs' stay, the sooner another takes over. A scheduler asks once a minute at least.
if place ~= request.place and silence < math.max(120000, math.min(now - request.before, 86400000)) then
  return cjson.encode({ runs = picked, faults = faults })
end

local function consider(id)
  local key = 'duly:run:' .. id
  local text = call('HGET', key, 'run')
  local run = text and cache_run(id, cjson.decode(text))
  if not run or not run.ended or run.ended > request.before or not may_archive(run) then return end
  local fields = call('HLEN', key)
  local bytes = call('MEMORY', 'USAGE', key, 'SAMPLES', fields > 8 and 100 or 8)
  picked[#picked + 1] = { id, bytes, fields, call('LLEN', 'duly:log:' .. id), redis.sha1hex(text) }
end

local from, to = request.after and '(' .. request.after or '-inf', (request.before + 2) * 1000
local page = call('ZRANGE', RUNS, from, to, 'BYSCORE', 'LIMIT', 0, request.most, 'WITHSCORES')
for index = 1, #page, 2 do
  local read, why = pcall(consider, page[index])
  if not read then faults[page[index]] = message_of(why) end
end
if request.writable and silence > 10000 and (place == request.place or #picked > 0) then
  call('HSET', META, 'archive', request.place, 'tended', now)
end
-- Runs that share the last one's score and are not on this page wait for the next pass.
return cjson.encode({ runs = picked, after = #page == 2 * request.most and page[#page] or nil, faults = faults })
