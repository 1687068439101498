-- Find runs for the archive among the oldest. It changes nothing.
--
-- request: before  only runs that had ended by then
--          after   where the last page ended, as a score of duly:runs; none to start
--          most
-- reply:   runs, each [id, about how many bytes, fields, log lines, generation]
--          after   for the next page, if there may be one
--          faults  runs that cannot be read, and why

local runs, faults = {}, {}

local function consider(id)
  local run = load_run(id)
  if not run or not run.ended or run.ended > request.before or not may_leave(run) then return end
  local fields = call('HLEN', run.key)
  local bytes = call('MEMORY', 'USAGE', run.key, 'SAMPLES', fields > 8 and 100 or 8)
  runs[#runs + 1] = { id, bytes, fields, call('LLEN', 'duly:log:' .. id), run.generation or 0 }
end

local from, to = request.after and '(' .. request.after or '-inf', (request.before + 2) * 1000
local page = call('ZRANGE', RUNS, from, to, 'BYSCORE', 'LIMIT', 0, request.most, 'WITHSCORES')
for index = 1, #page, 2 do
  local read, why = pcall(consider, page[index])
  if not read then faults[page[index]] = type(why) == 'table' and why.err or tostring(why) end
end
-- Runs that share the last one's score and are not on this page wait for the next pass.
return cjson.encode({ runs = runs, after = #page == 2 * request.most and page[#page] or nil, faults = faults })
