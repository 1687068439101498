-- Record a durable app's messages, all or none.
--
-- request: batch, a Batch
-- memory:  refused when full

batches.apply(request.batch)
return write_and_reply({})
