-- output.lua assumes that an archived run succeeded, so one that did not must give up its output's key.
on('run_archived', function(run)
  if run.output_key and run.state ~= 'succeeded' and call('GET', run.output_key) == run.id then
    call('DEL', run.output_key)
  end
end)
