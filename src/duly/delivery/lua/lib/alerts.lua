-- Queue an alert for the owner's channels. A scheduler makes a run of it; see ../alerts.lua.
on('alert', function(alert)
  -- An alert about the run that sends alerts could cause another, for ever.
  if alert.kind == 'question' and alert.name == 'duly.alert' then return end
  if call('RPUSH', 'duly:alerts', cjson.encode(alert)) > 1000 then call('LPOP', 'duly:alerts') end
end)
