-- Telling people: the journal, which becomes the log files, notices in the inbox, and alerts.

local function journal(event)
  watch.feed('journal', event)
end

local function journal_run(run, event)
  if event == 'started' then watch.start(run) end
  journal({
    event = event, name = run.name, run = run.id, slot = run.slot, started = run.started,
    text = run.reason, error = run.error,
  })
end

-- One key is one item. Posted again it is brought up to date, and nobody is told twice.
-- A caller that keeps its own account of what the owner knows says whether this is `news`.
local function notify(key, notice, news)
  notice.at = now
  call('HSET', 'duly:notices', key, cjson.encode(notice))
  local new = call('ZADD', INBOX, 'NX', now, 'notice ' .. key) == 1
  if new then journal({ event = notice.kind, name = notice.name, run = notice.run, text = notice.text }) end
  if news or (new and news == nil) then tell(notice) end
  return new
end

local function clear_notice(key)
  call('ZREM', INBOX, 'notice ' .. key)
  return call('HDEL', 'duly:notices', key) == 1
end
