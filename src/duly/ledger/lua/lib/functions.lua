-- Function flows. The function is one node, which an executor claims for a turn whenever it has news. A turn
-- ends with the calls that the function has made, and each call is a graph in a frame of its own.
--
-- Calls are numbered in the order in which they were made, and their results in the order in which they came.
-- The function is always given them in that second order, so every replay sees the same races.

do
  local function field_of(kind, step, number)
    return kind .. ':' .. step.address .. ':' .. (step.input_generation or 0) .. ':' .. number
  end

  -- It goes to the front of its queue: it has queued once already, and a thread is waiting with it.
  local function wake(step)
    if step.claimed or step.wait or step.state ~= 'running' then return end
    step.sequence = 0
    enqueue(step)
  end

  starters['function'] = function(step)
    step.retried, step.resumes = step.turn and true, nil
    starters.step(step)
  end

  function functions.end_call(step, prefix, result, generation)
    local run, frame = step.run, frame_of(step.run, prefix)
    if frame.ended then return end
    result.call, result.at, result.generation = frame.call, frame.at or now, generation
    frame.ended = true
    put(run, 'frame:' .. prefix, frame)
    put(run, field_of('result', step, step.results or 0), result)
    add_to(step, 'results', 1)
    save(step)
    if not result.output then races.drop(run, prefix .. '0', false) end
    wake(step)
  end

  local function make_call(step, made)
    local run, prefix = step.run, made.frame
    -- After a retry, the records of the same call are reused, unless it follows a result that is new.
    local earlier = run.generation and get_table(run, 'frame:' .. prefix)
    local since = math.max(step.input_generation or 0, made.since or 0)
    if not earlier or earlier.digest ~= made.digest then since = run.generation end
    open_frame(run, prefix, { graph = made.graph, back = step.address, call = made.number, digest = made.digest, turn = step.turn })
    put(run, field_of('call', step, made.number), { frame = prefix, name = made.name, digest = made.digest, generation = run.generation })
    step.calls = math.max(step.calls or 0, made.number + 1)
    enter(run, prefix .. '0', made.input, since)
  end

  function functions.cancel_calls(step, prefixes)
    for _, prefix in ipairs(prefixes) do
      local frame = frame_of(step.run, prefix)
      frame.ended = true
      put(step.run, 'frame:' .. prefix, frame)
      races.drop(step.run, prefix .. '0', true)
    end
  end

  local function end_turn(step, commit)
    step.state, step.turn, step.seen, step.resumes = 'running', commit.turn, commit.seen, true
    step.lines, step.updates, step.crashes = nil, nil, nil
  end

  function functions.make_calls(step, commit)
    for _, made in ipairs(commit.calls) do
      if not has_graph(made.graph) then return interrupt(step, 'the graph of a call was dropped', false) end
    end
    end_turn(step, commit)
    step.patches = commit.patches or step.patches
    if commit.cancels then functions.cancel_calls(step, commit.cancels) end
    for _, made in ipairs(commit.calls) do make_call(step, made) end
    if commit.more or (step.results or 0) > step.seen then wake(step) end
  end

  -- The first turn of a retry: keep only so many results, and forget the calls that have none among them.
  function functions.rewind(step, commit)
    local run, is_whole = step.run, commit.seen == (step.results or 0)
    step.retried, step.cause = nil, nil
    for _, cleanup in ipairs(commit.undo) do push_cleanup(run, cleanup) end
    if is_whole and step.output then return finish(step, step.output, step.output_generation or 0) end
    for _, number in ipairs(commit.forgets) do put(run, field_of('call', step, number), 'null') end
    local seen = math.min(step.seen, commit.seen)
    end_turn(step, commit)
    step.results, step.seen, step.output = commit.seen, seen, nil
    wake(step)
  end

  -- Return what a claim tells of the function. The usual turn has one new result, and needs no other read.
  function functions.progress(step)
    local results, seen = step.results or 0, step.seen or 0
    step.began = step.began or now
    return {
      turn = step.turn or '', began = step.began, generation = step.run.generation or 0, calls = step.calls or 0,
      results = results, seen = seen, patches = step.patches, retried = step.retried,
      latest = results == seen + 1 and get_table(step.run, field_of('result', step, seen)) or nil,
    }
  end

  -- Return whether a turn's commit is current. Turns share an attempt's number, so each names the one before it.
  -- An executor that has run a quick step may take the next turn `ahead` of a claim, and send both commits
  -- together. That turn counts only if the commit before it has just woken the function.
  function functions.accepts(step, executor, commit)
    if not step or (step.turn or '') ~= commit.after then return false end
    if not commit.ahead then return true end
    if newly_ready[#newly_ready] ~= step or not step.enqueued or step.results ~= commit.ahead then return false end
    newly_ready[#newly_ready] = nil
    dequeue(step)
    step.claimed, step.executor = true, executor
    add_to(step.run, 'running', 1)
    return true
  end
end
