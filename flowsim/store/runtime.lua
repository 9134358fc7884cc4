-- Compiles scripts, gives them the globals that Redis does, and runs them.
-- `run_command` and `random` are Python's. `load_direct` is only there on LuaJIT.
local cjson, cmsgpack, bit, sha1hex, run_command, random, load_direct = ...

local pairs, pcall, select, type, unpack = pairs, pcall, select, type, unpack

-- Scripts make much garbage and keep little. A small heap stays in the processor's cache.
collectgarbage("setpause", 200)

local MOST_ARGUMENTS_ON_THE_STACK = 12 -- lupa's cost grows with their square

local function copy(value)
  local result = {}
  for key, item in pairs(value) do result[key] = type(item) == "table" and copy(item) or item end
  return result
end

-- Siblings share their options and their parent, so what was decoded is cached. A script may edit
-- what it gets, so it gets a copy.
local function cached(decode, is_quick)
  local results, count = {}, 0
  local function keep(source, result, ...)
    if type(result) ~= "table" or #source > 200 or select("#", ...) > 0 then return result, ... end
    if count == 250 then results, count = {}, 0 end
    -- Much is only ever decoded once, so a quick decoder's result is kept only the second time.
    results[source], count = (results[source] == false or not is_quick) and copy(result), count + 1
    return result
  end
  return function(source)
    local result = results[source]
    if result then return copy(result) end
    return keep(source, decode(source))
  end
end

cjson.decode, cmsgpack.unpack = cached(cjson.decode), cached(cmsgpack.unpack, true)

local function fail(message) error({ err = message }) end

local function as_string(number)
  if type(number) ~= "number" then
    fail("ERR Lua redis lib command arguments must be strings or integers")
  end
  local is_integer = number % 1 == 0 and number < 2 ^ 53 and number > -2 ^ 53
  return (string.format(is_integer and "%d" or "%.17g", number)) -- the first is only quicker
end

local running -- the address of Python's list for the script call that is going on

-- Sends any command through lupa. Python also sees to errors and to fakeredis.
local function through_lupa(name, ...)
  if type(name) ~= "string" then fail("ERR Unknown Redis command called from script") end
  local words, count = { ... }, select("#", ...)
  for index = 1, count do
    if type(words[index]) ~= "string" then words[index] = as_string(words[index]) end
  end
  local reply
  if count > MOST_ARGUMENTS_ON_THE_STACK then
    reply = run_command(running, name, words)
  else
    reply = run_command(running, name, unpack(words))
  end
  if type(reply) == "table" and reply.err then fail(reply.err) end
  return reply
end

local direct = load_direct and load_direct(as_string, through_lupa)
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

-- As in Redis 7, a script can change none of them. So all runs can share them.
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
  local numbers = copy(math)
  function numbers.randomseed(seed) random(running, math.floor(math.abs(seed))) end
  function numbers.random(low, high)
    if not high then low, high = 1, low end
    return high and low + math.floor(random(running) * (high - low + 1)) or random(running)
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
  if last - first < 100 then return { unpack(items, first, last) } end -- it has to fit on the stack
  local part = {}
  for index = first, last do part[index - first + 1] = items[index] end
  return part
end

-- Makes the function that Python calls, with the address of its list for that call. `direct` reads
-- the input from that list, and otherwise it comes as a table. Its first item is put at index 0,
-- so that the rest can serve as ARGV.
local function entry(script, as_text)
  return function(address, input)
    local outer, ok, reply = running
    running = address
    if direct then
      ok, reply = direct.run(script, address, as_text)
    else
      input[0] = table.remove(input, 1)
      ok, reply = pcall(script, input)
    end
    running = outer
    if ok or type(reply) == "table" then return reply end
    if type(reply) == "string" then return { err = "ERR " .. reply } end
    error(reply, 0) -- a Python exception
  end
end

local runtime = {}

-- Gives the script as a function of its keys and arguments, or else nil and the error.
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

-- A trace that began in one of these would be abandoned at the script.
for _, each in ipairs(direct and { slice, entry, runtime.load, runtime.prepare, direct.run } or {}) do
  jit.off(each, true)
end

return runtime
