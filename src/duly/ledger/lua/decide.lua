-- A person's answer to something in the inbox.
--
-- request: entry, approved, by, note, edit (a value), keep (milliseconds)
--          token  made by the caller, so that a resent request gets the first answer
--          version  the step's generation and attempt, when the person saw its question
-- reply:   DecideReply

local step = load_entry(request.entry)
if step and step.decision and step.decision.token == request.token then
  return cjson.encode({ outcome = 'decided' })
elseif not step or step.wait ~= 'person' then
  return cjson.encode({ outcome = 'unknown' })
elseif request.version and request.version ~= (step.generation or 0) .. '.' .. (step.attempt or 0) then
  return cjson.encode({ outcome = 'unknown' })
end

local question = step.reason
unpark(step)
step.decision = {
  approved = request.approved, by = request.by, at = now, note = request.note,
  edited = request.edit and true, token = request.token,
}
local refusal = 'rejected by ' .. request.by .. (request.note and ': ' .. request.note or '')
if not is_live(step) then
  abandon(step)
elseif step.asks == 'effect' then
  -- Another step may have asked about the same effect, and been answered first.
  local key = 'duly:effect:' .. step.effect
  local effect = cjson.decode(call('GET', key) or '{}')
  local sender = effect.entry and load_entry(effect.entry)
  if not effect.result and not holds_claim(sender, effect.executor, effect.attempt) then
    if request.approved then
      call('DEL', key)
    else
      call('SET', key, cjson.encode({ result = 'null', entry = step.entry }), 'PX', request.keep)
    end
  end
  make_ready(step)
elseif step.asks ~= 'approval' and request.approved then
  make_ready(step)
elseif step.asks == 'mismatch' then
  fail(step, make_error('duly.errors', 'Nondeterminism', question))
elseif step.asks == 'rerun' then
  local message = step.node.name .. ' was interrupted, and running it again was ' .. refusal
  fail(step, make_error('celery.exceptions', 'WorkerLostError', message))
elseif step.answer_field then -- the step itself has asked, and deals with either answer
  put(step.run, step.answer_field, { approved = request.approved, note = request.note, edit = request.edit })
  step.answer_field, step.draft, step.schema = nil, nil, nil
  make_ready(step)
elseif request.approved then
  finish(step, request.edit or step.input)
else
  abandon(step, refusal)
  stop_scope(step, 'cancelled', refusal)
end
advance_ending(step.run)
return write_and_reply({ outcome = 'decided' })
