-- Say which earlier run of a job gave an output, or else record that this run has given it.
-- The output of a run that failed, was skipped or was cancelled does not count.
--
-- request: run, output (its digest and its job's name)
--          keep    milliseconds to remember it for; with none, nothing is recorded
-- reply:   earlier, if there is such a run

local key = 'duly:output:' .. request.output
local holder = call('GET', key)
if holder and holder ~= request.run then
  local earlier = load_run(holder)
  if not earlier or not earlier.ended or earlier.state == 'succeeded' then
    return cjson.encode({ earlier = holder })
  end
end
local run = request.keep and load_run(request.run)
if run then
  call('SET', key, request.run, 'PX', request.keep)
  run.gave = key
  put(run, 'run', run)
end
return conclude({})
