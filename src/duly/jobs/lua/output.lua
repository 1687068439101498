-- Say which earlier run of a job gave an output, or else record that this run has given it.
-- The output of a run that failed, was skipped or was cancelled does not count.
--
-- request: run, output (its digest and its job's name)
--          keep    milliseconds to remember it for; with none, nothing is recorded
-- reply:   earlier, if there is such a run

local key = 'duly:output:' .. request.output
local holder, digest, job = call('GET', key), string.match(request.output, '^([^:]*):(.*)$')
for former in pairs(former_names(job)) do holder = holder or call('GET', 'duly:output:' .. digest .. ':' .. former) end
if holder and holder ~= request.run then
  local earlier = load_run(holder)
  if not earlier or not earlier.ended or earlier.state == 'succeeded' then
    return cjson.encode({ earlier = holder })
  end
end
local run = request.keep and load_run(request.run)
if run then
  call('SET', key, request.run, 'PX', request.keep)
  run.output_key = key
  put(run, 'run', run)
end
return write_and_reply({})
