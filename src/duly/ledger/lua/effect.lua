-- The life of an effect's key: the intent to send, then the result, or word that nothing was sent.
--
-- request: executor, entry, attempt, effect (the key), token (one for each call of once), keep
--          action = "intend", "done" with result, or "unsent"
--          resend  with "intend": go ahead although an earlier sender's outcome is not known
--          stopping the step has been cancelled and is cleaning up, which may still send effects
-- reply:   EffectReply

local key = 'duly:effect:' .. request.effect
local effect = cjson.decode(call('GET', key) or '{}')
local mine = effect.token == request.token

-- Results need no fence: what a superseded sender has seen is still the truth.
if request.action == 'done' and not effect.result then
  effect = { result = request.result, entry = request.entry }
  call('SET', key, cjson.encode(effect), 'PX', request.keep)
elseif request.action == 'unsent' then
  if mine then call('DEL', key) end
  return cjson.encode({})
end
if effect.result then
  return cjson.encode({ outcome = 'done', result = effect.result, entry = effect.entry })
end

local step = load_entry(request.entry)
if not holds_claim(step, request.executor, request.attempt) or not (is_live(step) or request.stopping) then
  return cjson.encode({ outcome = 'stale' })
elseif step.run.sample or step.run.shadow then -- it sends nothing, and leaves the key to a real run
  return cjson.encode({ outcome = 'done', result = 'null', entry = request.entry })
elseif not mine and held_since_restore() then
  return cjson.encode({ outcome = 'held' })
elseif effect.token and not mine then
  local other = effect.entry ~= request.entry and load_entry(effect.entry)
  if holds_claim(other, effect.executor, effect.attempt) then return cjson.encode({ outcome = 'sending' }) end
  if not request.resend then return cjson.encode({ outcome = 'unknown', at = effect.at }) end
end

-- An open intent never expires. With the long lease, a sender that lost its claim has stopped.
call('SET', key, cjson.encode({
  token = request.token, entry = request.entry, executor = request.executor,
  attempt = request.attempt, at = effect.at or now,
}))
step.exclusive = true
save(step)
return write_and_reply({ outcome = 'go' })
