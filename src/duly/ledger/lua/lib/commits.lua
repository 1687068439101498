-- What an executor can report of a step that it has claimed; records.py describes each outcome.
-- A report on a claim that the executor no longer holds changes nothing, so it is safe to send twice.
--
-- exports: apply

local outcomes = {}

function outcomes.done(step, commit)
  local conflict = commit.state and stage_state(step, commit.state, commit.read)
  if conflict then return fail(step, conflict) end
  if step.node.pins_host and is_live(step) then
    local about = cjson.decode(call('HGET', 'duly:executor:' .. step.executor, 'about'))
    step.run.host, step.run.host_wait = about.home, step.node.pins_host
  end
  if commit.messages then store_messages(step.run, commit.messages) end
  if commit.cancels then functions.cancel_calls(step, commit.cancels) end
  if commit.at then frame_of(step.run, step.prefix).at = commit.at end
  if not commit.graph then return finish(step, commit.value) end
  -- It can have expired only if this commit has been on its way for a minute.
  if not has_graph(commit.graph) then return interrupt(step, 'its canvas was dropped', false) end
  if is_live(step) then expand(step, commit.graph) else abandon(step) end
end

function outcomes.failed(step, commit)
  step.cause = commit.cause
  fail(step, commit.value, commit.final)
end

function outcomes.skipped(step, commit)
  step.cause = commit.cause
  skip(step, commit.reason)
end

function outcomes.revoked(step, commit)
  abandon(step, commit.reason)
  stop_scope(step, 'cancelled', commit.reason)
end

function outcomes.retry(step, commit)
  if not is_live(step) then return fail(step, commit.value) end
  record_attempt(step, 'failed', commit.value)
  step.retries = (step.retries or 0) + 1
  if commit.arguments then step.input, step.called = commit.arguments, true end
  if commit.message then take_message(step, commit.message) end
  if commit.delay == 0 then return make_ready(step) end
  park(step, 'timer', 'waiting to retry after ' .. commit.reason, now + commit.delay)
end

function outcomes.interrupted(step, commit)
  -- When an event loop dies, any of its steps may be to blame, so none is charged. After `suspect` such
  -- deaths a step moves to a process of its own, where the blame is clear.
  if commit.suspect then step.suspected = (step.suspected or 0) + 1 end
  step.alone = step.alone or commit.alone or (commit.suspect and step.suspected >= commit.suspect) or nil
  interrupt(step, commit.reason, commit.charged)
end

function outcomes.stopped(step)
  if is_live(step) then interrupt(step, 'it was stopped by a cancellation', false) else abandon(step) end
end

function outcomes.unstarted(step, commit)
  step.alone = step.alone or commit.alone
  unclaim(step)
end

-- This was not an attempt: the executor has only worked out which semaphores the step must acquire.
function outcomes.needs_semaphores(step, commit)
  step.semaphores = commit.semaphores
  unclaim(step)
end

-- These outcomes lead further into the graph, so they are ignored if the run is ending.
local continuations = {}

function continuations.split(step, commit)
  step.items, step.page = commit.items, commit.page
  start_fan_out(step, commit.count)
end

-- This was not an attempt either: the executor has only sent the task.
function continuations.sent(step, commit)
  forget_attempt(step)
  take_message(step, commit.message)
  start(step)
end

function continuations.choose(step, commit)
  if commit.chosen then choose(step, commit.chosen) else finish(step, step.input) end
end

function continuations.listen(step, commit)
  listen(step, commit.event, step.node.timeout)
end

function continuations.spawn(step, commit)
  local run, spec, input_generation = step.run, commit.child, step.input_generation or 0
  local child, reason = load_run(spec.id), 'waiting for its child run ' .. spec.id
  local new_input = child and child.parent_generation ~= input_generation
  if not has_graph(spec.graph) then return unclaim(step) end -- as in outcomes.done
  step.child = spec.id
  if child and (child.ended or new_input) and (not child.ended or child.running or child.parked) then
    return park(step, 'timer', reason, now + 500) -- its last try has yet to stop
  end
  park(step, 'child', reason)
  local target = child or spec
  target.host, target.host_wait = run.host, run.host_wait
  if not child then
    spec.parent, spec.parent_generation, spec.slot, spec.sample = step.entry, input_generation, run.slot, run.sample
    spec.shadow, spec.headers = run.shadow, run.headers and as_reference(run, run.headers)
    local urgent = priority_of(step) <= priorities.urgent and run.priority
    spec.priority = urgent or spec.priority or step.node.priority or run.priority
    -- A child that runs under its parent's lock needs the same long lease and fencing token.
    spec.exclusive, spec.awaits_steps, spec.token = spec.exclusive or run.exclusive, run.exclusive, run.token
    inherit(spec, run)
    start_run(record_run(spec))
  elseif child.ended then
    child.parent_generation, child.token = input_generation, run.token
    if new_input then put(child, 'input', spec.input) end
    reopen(child, nil, new_input)
  end
end

function continuations.snooze(step, commit)
  record_attempt(step, 'waiting')
  local woken = step.woken -- while it was still deciding to snooze
  step.woken, step.awaits = nil, commit.awaits
  if woken then return make_ready(step) end
  if commit.wakeable then
    step.wait_list = SNOOZED
    call('ZADD', SNOOZED, now, step.entry)
  end
  park(step, 'timer', commit.reason, commit.due or now + commit.delay)
end

function continuations.unknown_effect(step, commit)
  record_attempt(step, 'interrupted')
  step.asks, step.effect, step.awaits = 'effect', commit.effect, nil
  park(step, 'person', commit.reason)
end

function continuations.needs_approval(step, commit)
  record_attempt(step, 'waiting')
  step.asks, step.draft, step.answer_field, step.awaits = 'approval', commit.value, commit.answer_field, nil
  step.schema = commit.schema
  park(step, 'person', commit.reason)
end

continuations.calls, continuations.rewind = functions.make_calls, functions.rewind

function continuations.mismatch(step, commit)
  record_attempt(step, 'interrupted')
  step.asks, step.resumes = 'mismatch', nil
  park(step, 'person', commit.reason)
end

local function append_lines(step, commit)
  -- Lines are numbered within their attempt, so that none is stored twice.
  local known = step.lines and step.lines[1] == step.attempt and step.lines[2] or 0
  local lines = {}
  for index = math.max(1, known - commit.offset + 1), #commit.lines do
    lines[#lines + 1] = commit.lines[index]
  end
  call_with('RPUSH', 'duly:log:' .. step.run.id, lines)
  step.lines = { step.attempt, math.max(known, commit.offset + #commit.lines) }
end

local function apply_one(executor, commit)
  local run = load_run(commit.run)
  local step = run and load_step(run, commit.address)
  if commit.after and not functions.accepts(step, executor, commit) then
    -- The function goes on from where it is when it gets that turn, and will not say these things again.
    if commit.ahead and step and step.turn == commit.after and not step.claimed then
      if commit.lines then append_lines(step, commit) end
      if commit.updates then add_updates(step, commit) end
      step.lines, step.updates = nil, nil
    end
    return
  end
  if not holds_claim(step, executor, commit.attempt) then return end
  if commit.outcome ~= 'done' or commit.progress then check_numbers(commit) end -- the usual one has none
  if commit.lines then append_lines(step, commit) end
  if commit.updates then add_updates(step, commit) end
  if not commit.outcome then
    step.progress = commit.progress or step.progress
    return save(step)
  end
  work_left = work_left - 1
  if commit.outcome == 'sent' and step.token then cancel_rates(step) end
  release_claim(step)
  if commit.batch then batches.commit(step, commit.batch) end
  if outcomes[commit.outcome] then
    outcomes[commit.outcome](step, commit)
  elseif is_live(step) then
    continuations[commit.outcome](step, commit)
  else
    abandon(step)
  end
  advance_ending(run)
  return step.entry
end

-- For a commit that has raised an error: its executor will not report on the step again.
local function drop_claim(executor, commit)
  local step = load_entry(commit.address .. ' ' .. commit.run)
  if not holds_claim(step, executor, commit.attempt) then return end
  release_claim(step)
  abandon(step)
  advance_ending(step.run)
end

local function apply(executor, commits)
  local settled = {}
  for _, commit in ipairs(commits or {}) do
    local done, entry = isolated(commit.run, apply_one, executor, commit)
    if done then
      settled[#settled + 1] = entry
    elseif commit.outcome then
      settled[#settled + 1] = commit.address .. ' ' .. commit.run
      pcall(drop_claim, executor, commit)
    end
  end
  call_with('SREM', 'duly:claims:' .. executor, settled)
end
