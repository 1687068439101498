-- Record several runs, each as submit.lua would. They may be different callers', so each fails by itself.
--
-- request: runs, each a RunSpec
-- reply:   SubmitManyReply
-- include: submitting
-- memory:  refused when full

local outcomes = {}
for index, spec in ipairs(request.runs) do
  local done, reply = isolated(spec.id, submit, spec)
  outcomes[index] = done and reply or { outcome = 'damaged' }
end
return write_and_reply({ outcomes = outcomes })
