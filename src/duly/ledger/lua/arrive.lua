-- A running step announces its output, to learn what will get it next. Of the members of a group, only the
-- last to arrive learns that. So a chord's body is sent once, by the task that completes its header.
--
-- request: executor, entry, attempt, value
-- reply:   ArriveReply

local step, value = load_entry(request.entry), request.value
if not holds_claim(step, request.executor, request.attempt) then return cjson.encode({ stale = true }) end
while is_live(step) do
  local owner, branch = owner_of(step)
  if not owner or owner.node.through or owner.stopped_by then break end
  if owner.count then
    put(owner.run, 'part:' .. owner.address .. ':' .. branch, value)
    if not has_arrived(owner, branch) then
      put(owner.run, 'arrived:' .. owner.address .. ':' .. branch, tostring(owner.generation or 0))
      add_to(owner, 'arriving', 1)
      save(owner)
    end
    if owner.done + (owner.arriving or 0) < owner.count then break end
    value = output_of(owner)
  end
  if owner.node.next then
    return write_and_reply({ graph = owner.graph, address = owner.prefix .. owner.node.next .. owner.indices, input = value })
  end
  step = owner
end
return write_and_reply({})
