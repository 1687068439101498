-- What an executor can report of a step that it holds. A report with a stale fence changes nothing,
-- which also makes it safe to send twice.

local outcomes = {}

function outcomes.done(step, commit)
  local conflict = commit.state and stage_state(step, commit.state, commit.read)
  if conflict then return fail(step, conflict) end
  if step.node.anchors and live(step) then
    local about = cjson.decode(call('HGET', 'duly:executor:' .. step.executor, 'about'))
    step.run.host, step.run.host_wait = about.home, step.node.anchors
  end
  if not commit.graph then return finish(step, commit.value) end
  -- It can have expired only if this commit has been on its way for a minute.
  if not has_graph(commit.graph) then return interrupt(step, 'its canvas was dropped', false) end
  if live(step) then expand(step, commit.graph) else abandon(step) end
end

function outcomes.failed(step, commit)
  fail(step, commit.value, commit.final)
end

function outcomes.skipped(step, commit)
  skip(step, commit.reason)
end

function outcomes.retry(step, commit)
  if not live(step) then return fail(step, commit.value) end
  file_attempt(step, 'failed', commit.value)
  step.retries = (step.retries or 0) + 1
  if commit.arguments then step.input, step.called = commit.arguments, true end
  if commit.delay == 0 then return ready(step) end
  park(step, 'timer', 'waiting to retry after ' .. commit.reason, now + commit.delay)
end

function outcomes.interrupted(step, commit)
  -- A step that may or may not be to blame is not charged. After so many times it leaves the event
  -- loop for a process of its own, where there is no doubt.
  if commit.suspect then step.suspected = (step.suspected or 0) + 1 end
  step.alone = step.alone or commit.alone or (commit.suspect and step.suspected >= commit.suspect) or nil
  interrupt(step, commit.reason, commit.charged)
end

function outcomes.stopped(step)
  if live(step) then interrupt(step, 'it was stopped by a cancellation', false) else abandon(step) end
end

function outcomes.unstarted(step, commit)
  step.alone = step.alone or commit.alone
  give_back(step)
end

-- The executor has filled the keys of the step's gates, or knows of new ones. That was not an attempt.
function outcomes.keyed(step, commit)
  step.gates = commit.gates
  give_back(step)
end

-- The rest only lead further into the graph, so they mean nothing to a run that is ending.
local onward = {}

function onward.split(step, commit)
  step.items, step.page = commit.items, commit.page
  open_fan(step, commit.count)
end

function onward.choose(step, commit)
  if commit.place then choose(step, commit.place) else finish(step, step.input) end
end

function onward.listen(step, commit)
  listen(step, commit.event, step.node.timeout)
end

function onward.spawn(step, commit)
  local run, spec, era = step.run, commit.child, step.era or 0
  local child, reason = load_run(spec.id), 'waiting for its child run ' .. spec.id
  local anew = child and child.parent_era ~= era
  if not has_graph(spec.graph) then return give_back(step) end -- as in outcomes.done
  step.child = spec.id
  if child and (child.ended or anew) and (not child.ended or child.running or child.parked) then
    return park(step, 'timer', reason, now + 500) -- its last try has yet to stop
  end
  park(step, 'child', reason)
  local heir = child or spec
  heir.host, heir.host_wait = run.host, run.host_wait
  if not child then
    spec.parent, spec.parent_era, spec.slot, spec.sample = step.entry, era, run.slot, run.sample
    spec.shadow = run.shadow
    spec.priority = spec.priority or step.node.priority or run.priority
    -- Under its parent's lock, it has the same lease and token, and ends only once it has stopped.
    spec.guarded, spec.careful, spec.token = spec.guarded or run.guarded, run.guarded, run.token
    begin(record_run(spec))
  elseif child.ended then
    child.parent_era, child.token = era, run.token
    if anew then put(child, 'input', spec.input) end
    reopen(child, nil, anew)
  end
end

-- The step met an effect whose outcome is not known, or one that another step is sending.
function onward.doubt(step, commit)
  file_attempt(step, 'interrupted')
  if commit.held then
    step.line = HELD_CALLS
    call('ZADD', HELD_CALLS, now, step.entry)
  end
  step.awaits = commit.awaits
  if commit.delay then return park(step, 'timer', commit.reason, now + commit.delay) end
  step.asks, step.effect = 'effect', commit.effect
  park(step, 'person', commit.reason)
end

-- A message must wait: for quiet hours to end, for its turn, or to be tried again.
function onward.hold(step, commit)
  file_attempt(step, 'waiting')
  if step.woken then ready(step) else park(step, 'timer', commit.reason, commit.due) end
  step.woken = nil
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
  if not holds(step, executor, commit.attempt) then return end
  if commit.outcome ~= 'done' or commit.progress then check_numbers(commit) end -- the usual one has none
  if commit.lines then append_lines(step, commit) end
  if not commit.outcome then
    step.progress = commit.progress or step.progress
    return save(step)
  end
  budget = budget - 1
  let_go(step)
  if outcomes[commit.outcome] then
    outcomes[commit.outcome](step, commit)
  elseif live(step) then
    onward[commit.outcome](step, commit)
  else
    abandon(step)
  end
  review(run)
  return step.entry
end

-- Its executor has finished with the step, and will not report on it again.
local function drop_claim(executor, commit)
  local step = load_entry(commit.address .. ' ' .. commit.run)
  if not holds(step, executor, commit.attempt) then return end
  let_go(step)
  abandon(step)
  review(step.run)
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
  call_with('SREM', 'duly:held:' .. executor, settled)
end
