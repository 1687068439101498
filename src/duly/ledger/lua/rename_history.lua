-- Move a part of a renamed job's history to its new name. It is safe to repeat.
--
-- request: old, new, at (when it was renamed), and either
--            costs  the key of one day's costs, or
--            none, for the latest of the runs that still have the old name
-- reply:   RenameReply
-- include: renaming

local old, new = request.old, request.new
if request.costs then
  for _, field in ipairs(call('HKEYS', request.costs)) do
    local name, model = string.match(field, '^(%S*)(.*)$')
    if name == old then add_account(request.costs, field, new .. model) end
  end
  return cjson.encode({ moved = 0 })
end

-- A run is ordered by the microsecond, and a little later if one script records many.
local latest = string.format('%d', (request.at + 1000) * 1000)
local ids = call('ZRANGE', 'duly:runs:' .. old, latest, '-inf', 'BYSCORE', 'REV', 'LIMIT', 0, 300)
for _, id in ipairs(ids) do rename_run(id, old, new) end
return write_and_reply({ moved = #ids })
