-- The request, the clock, and what every other file uses. keys.py says what each key holds, and
-- records.py what each field of a run, a step, a node and a commit means.
--
-- A script takes one JSON request and gives one JSON reply. Users' values pass through both as strings
-- and are never decoded, because cjson would round their numbers and turn [] into {}.

local call = redis.call
local request, now, microseconds -- set by begin_request(), in request.lua

local META, RUNS, OPEN, INBOX = 'duly:meta', 'duly:created', 'duly:open', 'duly:inbox'
local READY_QUEUES, TIMERS = 'duly:ready', 'duly:timers'
local LEASES, CANCELLING, LIMITS = 'duly:leases', 'duly:cancelling', 'duly:limits'

-- Redis serves nobody else while a script runs, so a script may touch only so many nodes. What is
-- left over waits in the ledger's own ready queue, or on a timer, for a later script.
local work_left

local function next_sequence()
  return call('HINCRBY', META, 'sequence', 1)
end

-- Return an error that the ledger itself has found, in the form that workers record theirs in.
local function make_error(module, name, message)
  return cjson.encode({ module = module, type = name, message = message })
end

-- cjson decodes Infinity and NaN but cannot encode them. Refuse them now, before anything is written.
local function check_numbers(fields, except)
  for name, value in pairs(fields) do
    local kind = type(value)
    if kind == 'number' and not (value > -1e100 and value < 1e100) then
      error({ err = 'INVALID ' .. name .. ' is ' .. tostring(value) })
    elseif kind == 'table' and value ~= except then
      check_numbers(value)
    end
  end
end

-- One command for a list of any length, in pieces that fit Lua's stack.
local function call_with(command, key, list)
  for first = 1, #list, 2000 do
    call(command, key, unpack(list, first, math.min(first + 1999, #list)))
  end
end

local function message_of(why)
  return type(why) == 'table' and why.err or tostring(why)
end
