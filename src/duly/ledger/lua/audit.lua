-- Add records to one of the audit trail's streams. A full server takes them, as it does a cancel.
--
-- request: key, records (each as JSON), most (that the stream keeps)
--          token  made by the caller, so that a resent request adds nothing

if call('SET', 'duly:receipt:' .. request.token, '', 'NX', 'EX', 60) then
  for _, record in ipairs(request.records) do
    call('XADD', request.key, 'MAXLEN', '~', request.most, '*', 'at', now, 'record', record)
  end
end
return cjson.encode({})
