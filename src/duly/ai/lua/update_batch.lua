-- Close a batch to further calls if it has gathered for long enough, and record how its submission stands.
--
-- request: executor, entry, attempt, batch
--          quiet, longest  it closes so long after its latest call, or its first
--          set             fields of its record; false removes one
-- reply:   BatchReply

local step, batch = load_entry(request.entry), load_batch(request.batch)
if not holds_claim(step, request.executor, request.attempt) then return cjson.encode({ stale = true }) end
if not batch then return cjson.encode({ now = now }) end

local closes = math.min(batch.latest + request.quiet, batch.opened + request.longest)
batch.closed = batch.closed or closes <= now or nil
for field, value in pairs(request.set) do batch[field] = value or nil end
save_batch(request.batch, batch)
return cjson.encode({ batch = batch, now = now, closes = closes })
