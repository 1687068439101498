-- Book what a step has spent already, with no reservation.
--
-- request: run, address, attempt, token, payer (as for reserve.lua), use
-- reply:   SpendReply
-- include: accounts

local run, field = load_run(request.run), 'charge:' .. request.token
if get(run, field) then return cjson.encode({ outcome = 'booked' }) end
if is_another_day(request.payer) then return cjson.encode({ outcome = 'clock', now = now }) end

count_run(request.payer)
book(request.payer, request.use, 1)
put(run, field, { address = request.address, attempt = request.attempt, at = now, uses = { request.use } })
return write_spend_and_reply({ outcome = 'booked' })
