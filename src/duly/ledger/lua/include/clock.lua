-- Note the latest time by which an entry was moved. A scheduler that finds it in the future knows that the
-- clock has gone back, even if that was while no scheduler ran.
local function note_scheduled(time)
  if time > (tonumber(call('HGET', META, 'scheduled')) or 0) then call('HSET', META, 'scheduled', time) end
end
