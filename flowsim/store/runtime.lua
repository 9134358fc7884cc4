-- Compiles scripts, gives them the globals that Redis does, and runs them.
-- `sha1hex`, `run_command` and `random` are Python functions. `load_direct` loads direct.lua, and
-- is nil on Lua 5.1.
local cjson, cmsgpack, bit, sha1hex, run_command, random, load_direct = ...

local pairs, pcall, select, type, unpack = pairs, pcall, select, type, unpack

-- Scripts make much garbage and keep little. A small heap stays in the processor's cache.
collectgarbage("setpause", 200)

local MOST_ARGUMENTS_ON_THE_STACK = 12 -- lupa's cost grows with the square of their number

local function fail(message) error({ err = message }) end

local function as_string(number)
  if type(number) ~= "number" then
    fail("ERR Lua redis lib command arguments must be strings or integers")
  end
  local is_integer = number % 1 == 0 and number < 2 ^ 53 and number > -2 ^ 53
  return (string.format(is_integer and "%d" or "%.17g", number)) -- "%d" gives the same, faster
end

-- The script call in progress. `list` is the address of the list that Python made for it (see
-- ScriptRunner.call), and direct.lua keeps that of the keyspace or meter in `target`.
local running = { list = 0, target = 0 }

-- Sends a command to Python through lupa. This is the slow way, and handles every command and error.
local function through_lupa(name, ...)
  if type(name) ~= "string" then fail("ERR Unknown Redis command called from script") end
  local words, count = { ... }, select("#", ...)
  for index = 1, count do
    if type(words[index]) ~= "string" then words[index] = as_string(words[index]) end
  end
  local reply
  if count > MOST_ARGUMENTS_ON_THE_STACK then
    reply = run_command(running.list, name, words)
  else
    reply = run_command(running.list, name, unpack(words))
  end
  if type(reply) == "table" and reply.err then fail(reply.err) end
  return reply
end

local direct = load_direct and load_direct(running, as_string, through_lupa)
local call = direct and direct.call or through_lupa

local SHARED_GLOBALS = {
  "assert", "error", "getmetatable", "ipairs", "next", "pairs", "rawequal", "rawget", "select",
  "setmetatable", "tonumber", "tostring", "type", "unpack", "xpcall",
}

local function refuse_to_write() error("Attempt to modify a readonly table", 2) end

local function read_only(fields)
  return setmetatable({}, { __index = fields, __newindex = refuse_to_write, __metatable = false })
end

local function with_error_text(ok, ...)
  if not ok and type((...)) == "table" and (...).err then return false, (...).err end
  return ok, ...
end

-- The globals that scripts see. They are read-only, as in Redis 7, so all runs can share them.
local function globals()
  local redis = {
    call = call,
    error_reply = function(message) return { err = message } end,
    status_reply = function(message) return { ok = message } end,
    sha1hex = sha1hex,
    log = function() end,
    replicate_commands = function() return true end,
    LOG_DEBUG = 0, LOG_VERBOSE = 1, LOG_NOTICE = 2, LOG_WARNING = 3,
  }
  function redis.pcall(...)
    local ok, reply = pcall(call, ...)
    if ok or type(reply) == "table" then return reply end
    error(reply, 0)
  end
  local numbers = setmetatable({}, { __index = math })
  function numbers.randomseed(seed) random(running.list, math.floor(math.abs(seed))) end
  function numbers.random(low, high)
    if not high then low, high = 1, low end
    return high and low + math.floor(random(running.list) * (high - low + 1)) or random(running.list)
  end
  local names = {
    bit = bit, cjson = cjson, cmsgpack = cmsgpack, math = numbers, redis = redis, string = string, table = table,
  }
  for name, library in pairs(names) do names[name] = read_only(library) end
  for _, name in ipairs(SHARED_GLOBALS) do names[name] = _G[name] end
  function names.pcall(...) return with_error_text(pcall(...)) end
  return read_only(setmetatable(names, {
    __index = function(_, name)
      error("Script attempted to access nonexistent global variable '" .. tostring(name) .. "'", 2)
    end,
  }))
end

local GLOBALS = globals()

local function slice(items, first, last)
  if last - first < 100 then return { unpack(items, first, last) } end -- faster, but limited by the stack
  local part = {}
  for index = first, last do part[index - first + 1] = items[index] end
  return part
end

-- Wraps a script in the function that Python calls with the address of its list for that call.
-- On LuaJIT the input is read from that list, and on Lua 5.1 it comes as a table. The input's first
-- item goes at index 0, so that the rest can serve as ARGV.
local function entry(script, as_text)
  return function(address, input)
    local outer_list, outer_target, ok, reply = running.list, running.target
    running.list = address
    if direct then
      ok, reply = direct.run(script, as_text)
    else
      input[0] = table.remove(input, 1)
      ok, reply = pcall(script, input)
    end
    running.list, running.target = outer_list, outer_target
    if ok or type(reply) == "table" then return reply end
    if type(reply) == "string" then return { err = "ERR " .. reply } end
    error(reply, 0) -- a Python exception
  end
end

local runtime = {}

-- Compiles a script to a function of its keys and arguments. Returns nil and the error if it is bad.
-- `definitions` run once, and `rest` at each call.
function runtime.compile(name, definitions, rest)
  local source = "local KEYS, ARGV; " .. definitions
    .. " return function(keys, args) KEYS, ARGV = keys, args; " .. rest .. "\nend"
  local compiled, problem = loadstring(source, "=" .. name)
  if not compiled then return nil, problem end
  if direct then jit.off(compiled, true) end -- tracing a script costs more than it gains
  return setfenv(compiled, GLOBALS)()
end

-- Whether this is the body of one function and nothing more, and uses none of these variables.
function runtime.stands_alone(variables, body)
  local declared = variables == "" and "" or "local " .. variables
  local chunk = loadstring(declared .. " return {function" .. body .. "}")
  if not chunk then return false end
  local ok, made = pcall(setfenv(chunk, {}))
  return ok and #made == 1 and debug.getupvalue(made[1], 1) == nil
end

-- An entry whose input is as for EVAL: the number of keys, the keys, and the arguments.
function runtime.load(script)
  return entry(function(input)
    local count = tonumber(input[0])
    return script(slice(input, 1, count), slice(input, count + 1, #input))
  end, false)
end

-- An entry whose input is the job id and then the arguments. A key is a string, or the parts
-- around the id.
function runtime.prepare(script, ...)
  local patterns, count, with_id = { ... }, select("#", ...), {}
  for index, key in ipairs(patterns) do
    if type(key) == "table" then with_id[#with_id + 1] = index end
  end
  return entry(function(input)
    local keys, id = { unpack(patterns, 1, count) }, input[0]
    input[0] = nil
    for at = 1, #with_id do
      local parts = keys[with_id[at]]
      keys[with_id[at]] = parts[1] .. id .. parts[2]
    end
    return script(keys, input)
  end, true)
end

-- These call scripts, which LuaJIT does not trace, so tracing them would be wasted work.
for _, each in ipairs(direct and { slice, entry, runtime.load, runtime.prepare, direct.run } or {}) do
  jit.off(each, true)
end

return runtime
