-- The request, the clock and the key names. keys.py says what each key holds.
--
-- A script takes one JSON request and answers with one JSON reply. Users' values pass through both
-- as strings and are never decoded: cjson would round their numbers and turn [] into {}.

local call = redis.call
local request, now, microseconds -- set by open(), in requests.lua

local META, RUNS, OPEN, INBOX = 'duly:meta', 'duly:runs', 'duly:open', 'duly:inbox'
local LANES, TIMERS = 'duly:lanes', 'duly:timers'
local LEASES, CANCELLING, LIMITS = 'duly:leases', 'duly:cancelling', 'duly:limits'

-- How many more nodes this script may touch. What is left over waits in the ledger's own lane.
local budget

local function ticket()
  return call('HINCRBY', META, 'ticket', 1)
end

-- An error that the ledger itself finds, in the form that workers record theirs.
local function fault(module, name, message)
  return cjson.encode({ module = module, type = name, message = message })
end

-- cjson reads Infinity and NaN, but raises when it meets them again in a record, after other writes.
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
