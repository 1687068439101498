-- Record a run, and make its first steps ready.
--
-- request: run, a RunSpec
-- reply:   SubmitReply
-- include: submitting
-- memory:  refused when full

return write_and_reply(submit(request.run))
