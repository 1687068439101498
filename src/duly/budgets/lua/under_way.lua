-- List a page of the reservations whose calls are still under way. It changes nothing.
--
-- request: cursor
-- reply:   UnderWayReply
-- include: accounts

local cursor, page = unpack(call('HSCAN', RESERVED, request.cursor, 'COUNT', 200))
local found = {}
for index = 1, #page, 2 do
  local reservation = cjson.decode(page[index + 1])
  local payer, use = reservation.payer, reservation.use
  if use.usd and not is_dead(reservation) then
    found[page[index]] = { payer.runs[1], owner_now(payer, payer.name), payer.periods.day, use.model, use.usd }
  end
end
return cjson.encode({ cursor = cursor, calls = found })
