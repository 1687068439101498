-- Count a part of a durable app's chord, or change how many it has.
--
-- A task is counted before its commit, so its part is open until then. An open part that finds the chord
-- complete prepares the body, and lib/tasks.lua records the latest such body once no part is open.
-- The values are deleted only then, so no crash can lose the body.
--
-- request: chord, and one of
--          part, value  the part's name, and its state and result; with `open` if a commit is to follow
--          size         how many parts the header has
--          add          a part that a task has added, by name
-- reply:   ChordReply

local key = 'duly:chord:' .. request.chord
local header, joined, size, added, count, last =
  unpack(call('HMGET', key, 'header', 'joined', 'size', 'added', 'count', 'last'))
if not header then return cjson.encode({ known = joined ~= false }) end
if request.size then call('HSET', key, 'size', request.size) end
if request.add then call('HINCRBY', key, 'added', call('HSETNX', key, 'added:' .. request.add, 1)) end
if not request.part then return cjson.encode({ known = true }) end

local new, mark = call('HSET', key, 'part:' .. request.part, request.value), 'open:' .. request.part
count = (tonumber(count) or 0) + new
-- A committed part is not opened again: this may be an attempt that has lost its claim, and never commits.
if new == 1 and request.open then call('HINCRBY', key, 'open', call('HSET', key, mark, 1)) end
local complete = size and count >= tonumber(size) + (tonumber(added) or 0)
if complete and (new == 1 or call('HEXISTS', key, mark) == 1) then last = request.part end
call('HSET', key, 'count', count, unpack(last and { 'last', last } or {}))
return cjson.encode({ known = true, joins = last == request.part })
