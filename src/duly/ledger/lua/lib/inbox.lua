-- The three ways in which a script reports an event: the journal, which becomes the log files, a notice in
-- the inbox, and the plug-ins' callbacks.

local FEED_LENGTH = 100000 -- a bound, in case nobody ever reads a feed
local NOTICE_RUNS = 'duly:notice:'

local function append_to_feed(name, event)
  event.at = now
  call('XADD', 'duly:feed:' .. name, 'MAXLEN', '~', FEED_LENGTH, '*', 'event', cjson.encode(event))
end

local function journal(event)
  append_to_feed('journal', event)
end

local function journal_run(run, event)
  journal({
    event = event, name = run.name, run = run.id, slot = run.slot, started = run.started,
    text = run.reason, error = run.error,
  })
end

local call_back

-- Put a notice in the inbox. Posting the same key again updates it, and alerts nobody a second time.
-- A caller that tracks for itself what the owner has been told passes `news`, true or false.
local function notify(key, notice, news)
  notice.at = notice.at or now
  call('HSET', 'duly:notices', key, cjson.encode(notice))
  local new = call('ZADD', INBOX, 'NX', now, 'notice ' .. key) == 1
  if new then journal({ event = notice.kind, name = notice.name, run = notice.run, text = notice.text }) end
  if news or (new and news == nil) then
    notice.key = key
    call_back('alert', notice)
  end
  return new
end

local function clear_notice(key)
  call('DEL', NOTICE_RUNS .. key)
  call('ZREM', INBOX, 'notice ' .. key)
  return call('HDEL', 'duly:notices', key) == 1
end

-- A plug-in's Lua registers callbacks with on(name, callback). Each is given a run, unless it says otherwise.
local callbacks = {
  run_opened = {}, -- a job's run has been recorded or retried, and has yet to end
  run_reopened = {}, -- any ended run starts again, so clear the fields that told of its last try
  run_started = {}, -- a job's first step is claimed
  work_done = {}, -- a job's work has succeeded, before any delivery
  run_ended = {}, -- in any state
  run_archived = {}, -- it is about to leave Redis
  slot_missed = {},
  step_failed = {}, -- given the step, after its own retries
  alert = {}, -- given a notice that the owner should hear of
  -- Given `old`, `new`, and functions that move what a plug-in keeps by a job's name:
  -- key(PREFIX), field(HASH), counter(HASH) and notice(PREFIX).
  job_renamed = {},
}
local current_plugin -- luacheck: ignore 221 (scripts.py sets it before each plug-in's files)

local function on(name, callback) -- luacheck: ignore 211
  if not callbacks[name] then error('there is no callback named ' .. tostring(name) .. ' in inbox.lua', 2) end
  table.insert(callbacks[name], { current_plugin, callback })
end

-- A callback that raises must not leave the transition half done, so its error goes to the inbox.
function call_back(name, subject)
  for _, registered in ipairs(callbacks[name]) do
    local plugin, callback = unpack(registered)
    local went_through, why = pcall(callback, subject)
    if not went_through then
      local text = 'its ' .. name .. ' callback failed: ' .. message_of(why):gsub('^user_function:%d+: ', '')
      notify('callback:' .. plugin .. ':' .. name, { kind = 'alert', name = plugin, text = text })
    end
  end
end
