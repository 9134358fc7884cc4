-- What Redis gives a script: its globals, and `redis.call` over commands written in Python.
local cjson, cmsgpack, bit, sha1hex = ...

local concat, find, format = table.concat, string.find, string.format
local pairs, pcall, select, type, unpack = pairs, pcall, select, type, unpack

local MOST_VALUES_ON_THE_STACK = 1000

local function copy(value)
  local result = {}
  for key, item in pairs(value) do result[key] = type(item) == "table" and copy(item) or item end
  return result
end

-- Siblings share their options and their parent, so what was decoded is cached. A script may edit
-- what it gets, so it gets a copy.
local function cached(decode)
  local results, count = {}, 0
  local function keep(source, result, ...)
    if type(result) ~= "table" or #source > 200 or select("#", ...) > 0 then return result, ... end
    if count == 250 then results, count = {}, 0 end
    -- Much is only ever decoded once, so the copy is made when it comes a second time.
    results[source], count = results[source] == false and copy(result), count + 1
    return result
  end
  return function(source)
    local result = results[source]
    if result then return copy(result) end
    return keep(source, decode(source))
  end
end

cjson.decode, cmsgpack.unpack = cached(cjson.decode), cached(cmsgpack.unpack)

-- Commands

local function fail(message) error({ err = message }) end

local NUMERALS = {}
for number = -1, 1000 do NUMERALS[number] = tostring(number) end

local function word(value)
  if type(value) == "number" then return NUMERALS[value] or format("%.17g", value) end
  fail("ERR Lua redis lib command arguments must be strings or integers")
end

-- Calls a command with its arguments as strings. Short calls are spared a table.
local function send(command, count, a, b, c, ...)
  if count == 0 then return command() end
  if type(a) ~= "string" then a = word(a) end
  if count == 1 then return command(a) end
  if type(b) ~= "string" then b = word(b) end
  if count == 2 then return command(a, b) end
  if type(c) ~= "string" then c = word(c) end
  if count == 3 then return command(a, b, c) end
  local rest, is_ready = { ... }, true
  for index = 1, count - 3 do
    if type(rest[index]) ~= "string" then rest[index], is_ready = word(rest[index]), false end
  end
  if is_ready then return command(a, b, c, ...) end
  return command(a, b, c, unpack(rest))
end

-- Python gives a list's items one by one, or as one table if there are very many.
local SHAPES = {
  value = function(reply) return reply or false end,
  status = function(reply) return reply and { ok = reply } or false end,
  list = function(...) return type((...)) == "table" and (...) or { ... } end,
  sparse = function(...)
    if type((...)) == "table" then return (...) end
    local items = { ... }
    for index = 1, select("#", ...) do items[index] = items[index] or false end
    return items
  end,
}
SHAPES.nested = SHAPES.value

-- Scripts read the same fields of a queue's own keys for every job, and a call into Python is
-- costly, so the last reply to each of these commands is cached until its key is written. A ZADD
-- that adds nothing changes nothing the second time, so it can be cached like a read.
local CACHEABLE = { HGET = true, HMGET = true, ZADD = true, ZRANGEBYSCORE = true }
local WRITES_OTHER_KEYS = {
  BRPOPLPUSH = true, DEL = true, RENAME = true, RPOPLPUSH = true, UNLINK = true,
}

-- The `redis.call` of one store, and the means to choose and to clear what it caches.
local function caller(find_command, run_slowly)
  local cacheable_keys, cache = {}, {}

  local function bind(name)
    local upper = name:upper()
    local command, kind = find_command(upper)
    local shape = SHAPES[kind]

    local function slowly(problem, ...)
      cache = {}
      local reply = send(function(...) return run_slowly(problem, upper, ...) end, select("#", ...), ...)
      if type(reply) == "table" and reply.err then fail(reply.err) end
      return reply or false
    end

    if not command or upper:sub(1, 5) == "FLUSH" then
      return function(...) return slowly(false, ...) end
    end

    local problem
    local function shaped(ok, ...)
      if ok then return shape(...) end
      problem = ...
    end

    local function direct(...)
      local reply = shaped(pcall(send, command, select("#", ...), ...))
      if reply ~= nil then return reply end
      if type(problem) == "table" then error(problem) end
      return slowly(problem, ...)
    end

    if CACHEABLE[upper] then
      return function(...)
        local key, a, b, c, d, e, more = ...
        if not cacheable_keys[key] then return direct(...) end
        local last = cache[key] and cache[key][upper]
        if last and last[1] == a and last[2] == b and last[3] == c and last[4] == d
          and last[5] == e and last.count == select("#", ...) then
          return type(last.reply) == "table" and { unpack(last.reply) } or last.reply
        end
        if upper == "ZADD" then cache[key] = nil end
        local reply = direct(...)
        local is_list = type(reply) == "table"
        if more == nil and (upper ~= "ZADD" or reply == 0) and not (is_list and #reply > 10) then
          cache[key] = cache[key] or {}
          cache[key][upper] = {
            a, b, c, d, e, count = select("#", ...), reply = is_list and { unpack(reply) } or reply,
          }
        end
        return reply
      end
    end
    local writes_other_keys = WRITES_OTHER_KEYS[upper]
    return function(...)
      for index = 1, writes_other_keys and select("#", ...) or 1 do
        local key = select(index, ...)
        if cache[key] then cache[key] = nil end
      end
      return direct(...)
    end
  end

  local commands = setmetatable({}, {
    __index = function(commands, name)
      if type(name) ~= "string" then fail("ERR Unknown Redis command called from script") end
      commands[name] = bind(name)
      return commands[name]
    end,
  })

  local function call(name, ...) return commands[name](...) end
  local function cache_key(key) cacheable_keys[key] = true end
  local function clear_cache() cache = {} end
  return call, cache_key, clear_cache
end

-- Scripts

local SHARED_GLOBALS = {
  "assert", "error", "getmetatable", "ipairs", "next", "pairs", "rawequal", "rawget", "select",
  "setmetatable", "tonumber", "tostring", "type", "unpack", "xpcall",
}

local NO_OTHER_GLOBALS = {
  __index = function(_, name)
    error("Script attempted to access nonexistent global variable '" .. tostring(name) .. "'", 2)
  end,
  __newindex = function() error("Attempt to modify a readonly table", 2) end,
}

local function with_error_text(ok, ...)
  if not ok and type((...)) == "table" and (...).err then return false, (...).err end
  return ok, ...
end

-- Each store has its own copies of the libraries, so that no run can change the next.
local function globals(call)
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
  local names = copy({
    bit = bit, cjson = cjson, cmsgpack = cmsgpack, math = math, string = string, table = table,
  })
  for _, name in ipairs(SHARED_GLOBALS) do names[name] = _G[name] end
  names.redis = redis
  function names.pcall(...) return with_error_text(pcall(...)) end
  local state = 1
  function names.math.randomseed(seed) state = math.abs(seed) % 2147483646 + 1 end
  function names.math.random(low, high)
    state = state * 48271 % 2147483647
    if not high then low, high = 1, low end
    return high and low + math.floor(state / 2147483647 * (high - low + 1)) or state / 2147483647
  end
  return setmetatable(names, NO_OTHER_GLOBALS)
end

local runtime = {}

-- A reply that is no table is given as it is. A table is given as its kind and its contents.
function runtime.export(reply)
  if type(reply) ~= "table" then return reply end
  if type(reply.err) == "string" then return "error", reply.err end
  if type(reply.ok) == "string" then return "status", reply.ok end
  local count, is_plain = 0, true
  while reply[count + 1] ~= nil do
    count = count + 1
    is_plain = is_plain and type(reply[count]) == "string" and not find(reply[count], "\0", 1, true)
  end
  if is_plain and count > 0 then return "strings", concat(reply, "\0", 1, count) end
  if count > MOST_VALUES_ON_THE_STACK then return "table", reply, count end
  if count == 0 then return "table", reply, 0 end
  return "items", unpack(reply, 1, count)
end

local function outcome(ok, reply)
  if ok or type(reply) == "table" then return runtime.export(reply) end
  if type(reply) == "string" then return "error", "ERR " .. reply end
  error(reply, 0) -- a Python exception that is no reply
end

-- Gives a function that makes the script's function afresh, or else nil and the error.
function runtime.compile(name, source)
  return loadstring("return function(KEYS, ARGV) " .. source .. "\nend", "=" .. name)
end

function runtime.library(find_command, run_slowly, may_cache)
  local call, cache_key, clear_cache = caller(find_command, run_slowly)
  local library, environment = { clear_cache = clear_cache }, globals(call)

  -- A function of the keys and the arguments, as two tables.
  function library.load(compiled)
    local script = setfenv(compiled(), environment)
    return function(keys, args) return outcome(pcall(script, keys, args)) end
  end

  -- A function of the job id and the arguments. A key is a string, or the parts around the id.
  function library.prepare(compiled, ...)
    local script, patterns, count = setfenv(compiled(), environment), { ... }, select("#", ...)
    local with_id = {}
    for index, key in ipairs(patterns) do
      if type(key) == "table" then
        with_id[#with_id + 1] = index
      elseif may_cache then
        cache_key(key)
      end
    end
    return function(id, ...)
      local keys = { unpack(patterns, 1, count) }
      for at = 1, #with_id do
        local parts = keys[with_id[at]]
        keys[with_id[at]] = parts[1] .. id .. parts[2]
      end
      return outcome(pcall(script, keys, { ... }))
    end
  end

  return library
end

return runtime
