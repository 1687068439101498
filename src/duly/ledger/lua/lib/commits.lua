-- What an executor can report of a step that it holds. A report with a stale fence changes nothing,
-- which also makes it safe to send twice.

local outcomes = {}

function outcomes.done(step, commit)
  if commit.state then
    local staged = get_table(step.run, 'staged') or {}
    for name, value in pairs(commit.state) do staged[name] = value end
    step.run.staged = true
    put(step.run, 'staged', staged)
  end
  if not commit.graph then return finish(step, commit.value) end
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
  step.alone = step.alone or commit.alone
  interrupt(step, commit.reason, commit.charged)
end

outcomes.stopped, outcomes.unstarted = again, give_back

-- The executor has read the keys of the step's gates from its input. That was not an attempt.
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
  local child = load_run(commit.child.id)
  step.child = commit.child.id
  park(step, 'child', 'waiting for its child run ' .. step.child)
  if not child then
    commit.child.parent, commit.child.slot = step.entry, step.run.slot
    commit.child.sample = step.run.sample
    commit.child.priority = commit.child.priority or step.node.priority or step.run.priority
    begin(record_run(commit.child))
  elseif child.running or child.parked then -- the last try has yet to stop: look again shortly
    unpark(step)
    park(step, 'timer', 'waiting for its child run ' .. step.child, now + 500)
  elseif child.ended then
    local anew = step.era == step.generation
    if anew then put(child, 'input', commit.child.input) end
    reopen(child, nil, anew)
  end
end

-- The step met an effect whose outcome is not known, or one that another step is sending.
function onward.doubt(step, commit)
  file_attempt(step, 'interrupted')
  if commit.delay then return park(step, 'timer', commit.reason, now + commit.delay) end
  step.asks, step.effect = 'effect', commit.effect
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

local function apply(executor, commits)
  local settled = {}
  for _, commit in ipairs(commits or {}) do
    local run = load_run(commit.run)
    local step = run and load_step(run, commit.address)
    if holds(step, executor, commit.attempt) then
      if commit.lines then append_lines(step, commit) end
      if commit.outcome then
        budget = budget - 1
        settled[#settled + 1] = step.entry
        let_go(step)
        if outcomes[commit.outcome] then
          outcomes[commit.outcome](step, commit)
        elseif live(step) then
          onward[commit.outcome](step, commit)
        else
          abandon(step)
        end
        review(run)
      else
        step.progress = commit.progress or step.progress
        save(step)
      end
    end
  end
  call_with('SREM', 'duly:held:' .. executor, settled)
end
