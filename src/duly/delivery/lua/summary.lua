-- Queue a day's summary for the owner's channels, unless another process has, and start to count the next.
--
-- request: since   when the counting began, as its sender read it; none at first
--          text    the summary; without one, the counting only begins
--          counts  those that it reports. Runs that have ended since they were read stay counted

local SUMMARY = 'duly:summary'
if tonumber(call('HGET', SUMMARY, 'since')) ~= request.since then return cjson.encode({}) end
call('HSET', SUMMARY, 'since', now)
for field, count in pairs(request.counts or {}) do
  if call('HINCRBY', SUMMARY, field, -count) <= 0 then call('HDEL', SUMMARY, field) end
end
if request.text then
  journal({ event = 'summary', name = 'duly', text = request.text })
  -- It passes quiet hours, since its owner has chosen the time.
  call_back('alert', { kind = 'summary', name = 'duly', text = request.text, critical = true })
end
return cjson.encode({})
