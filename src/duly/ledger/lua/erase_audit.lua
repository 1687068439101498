-- Replace records of the audit trail. A stream's entry cannot be changed, so each moves to another stream.
--
-- request: records, each with id (of its entry), at and record (the new one); most (that the stream keeps)

for _, new in ipairs(request.records) do
  if call('XDEL', 'duly:audit', new.id) == 1 then
    call('XADD', 'duly:audit:erased', 'MAXLEN', '~', request.most, '*', 'at', new.at, 'record', new.record)
  end
end
return cjson.encode({})
