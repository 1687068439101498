-- List the runs that have waited longest to be saved in history.
--
-- request: most
-- reply:   UnsavedReply

local page, found = call('ZRANGE', 'duly:unsaved', 0, request.most - 1, 'WITHSCORES'), {}
for index = 1, #page, 2 do
  local id = page[index]
  local fields = call('HLEN', 'duly:run:' .. id)
  local bytes = call('MEMORY', 'USAGE', 'duly:run:' .. id, 'SAMPLES', fields > 8 and 100 or 8) or 0
  found[#found + 1] = { id, page[index + 1], call('ZSCORE', RUNS, id) or '', bytes, fields, call('LLEN', 'duly:log:' .. id) }
end
return cjson.encode({ runs = found })
