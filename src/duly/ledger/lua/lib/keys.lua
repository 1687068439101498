-- The request, the clock and the key names. keys.py says what each key holds.
--
-- A script takes one JSON request and answers with one JSON reply. Users' values pass through both
-- as strings and are never decoded: cjson would round their numbers and turn [] into {}.

local call = redis.call
local request, now, microseconds -- set by open(), in requests.lua

local META, RUNS, OPEN, INBOX = 'duly:meta', 'duly:runs', 'duly:open', 'duly:inbox'
local LANES, TIMERS = 'duly:lanes', 'duly:timers'
local LEASES, CANCELLING = 'duly:leases', 'duly:cancelling'

-- How many more nodes this script may touch. What is left over waits in the ledger's own lane.
local budget

local function ticket()
  return call('HINCRBY', META, 'ticket', 1)
end

-- An error that the ledger itself finds, in the form that workers record theirs.
local function fault(module, name, message)
  return cjson.encode({ module = module, type = name, message = message })
end

-- One command for a list of any length, in pieces that fit Lua's stack.
local function call_with(command, key, list)
  for first = 1, #list, 2000 do
    call(command, key, unpack(list, first, math.min(first + 1999, #list)))
  end
end
