-- What Redis gives a script (redis, cjson, cmsgpack), over commands written in Python.
local decode_json, msgpack = ...

local concat, format, gsub = table.concat, string.format, string.gsub
local pairs, type, unpack = pairs, type, unpack

local ESCAPES = {
  ['"'] = '\\"', ["\\"] = "\\\\", ["/"] = "\\/", ["\127"] = "\\u007f",
  ["\b"] = "\\b", ["\f"] = "\\f", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t",
}
for code = 0, 31 do
  local character = string.char(code)
  ESCAPES[character] = ESCAPES[character] or format("\\u%04x", code)
end

local function encode(value)
  local kind = type(value)
  if kind == "string" then
    return '"' .. gsub(value, '[%c"\\/]', ESCAPES) .. '"'
  elseif kind == "number" then
    return format("%.14g", value)
  elseif kind ~= "table" then
    return value == nil and "null" or tostring(value)
  end
  local parts, count = {}, 0
  if value[1] ~= nil then
    for index = 1, #value do parts[index] = encode(value[index]) end
    return "[" .. concat(parts, ",") .. "]"
  end
  for key, item in pairs(value) do
    count = count + 1
    parts[count] = encode(key) .. ":" .. encode(item)
  end
  table.sort(parts) -- the order of pairs() differs from process to process
  return "{" .. concat(parts, ",") .. "}"
end

-- Siblings share their options and their parent, and no script edits a table that it has
-- encoded or decoded, so results can be used again.
local function remembered(convert)
  local results, count = {}, 0
  return function(source)
    local result = results[source]
    if result == nil then
      if count == 250 then results, count = {}, 0 end
      result, count = convert(source), count + 1
      results[source] = result
    end
    return result
  end
end

local cjson = { encode = remembered(encode), decode = remembered(decode_json) }
local cmsgpack = { unpack = remembered(msgpack.unpack) }

local runtime = {}

-- A script's opening definitions run once, and the rest of it at each call.
function runtime.compile(name, definitions, rest)
  if not loadstring(definitions) then definitions, rest = "", definitions .. rest end
  local source = "local redis, cjson, cmsgpack, KEYS, ARGV = ...; " .. definitions
    .. "return function(keys, args) KEYS, ARGV = keys, args; " .. rest .. "\nend"
  return assert(loadstring(source, "=" .. name))
end

-- Scripts put the same questions to a queue's own keys for every job, and a call into Python is
-- dear, so the last answer of each kind is kept until its key is written. A ZADD that added no
-- member counts as a question: repeating it changes nothing.
local REPEATABLE = { HGET = true, HMGET = true, XTRIM = true, ZADD = true, ZRANGEBYSCORE = true }
local WRITES_SEVERAL = { DEL = true, RENAME = true, RPOPLPUSH = true }

local function sparing(commands)
  local redis, queue_keys, answers = {}, {}, {}

  local function ask(name, key, ...)
    local a, b, c, d, e, more = ...
    local known = answers[key]
    local last = known and known[name]
    if last and last[1] == a and last[2] == b and last[3] == c and last[4] == d and last[5] == e
      and not more then
      return last.reply
    end
    if name == "ZADD" then known, answers[key] = nil, nil end
    local reply = commands[name](key, ...)
    if not more and (name ~= "ZADD" or reply == 0) then
      answers[key] = known or {}
      answers[key][name] = { a, b, c, d, e, reply = reply }
    end
    return reply
  end

  function redis.call(name, key, ...)
    if queue_keys[key] then
      if REPEATABLE[name] then return ask(name, key, ...) end
      if name ~= "XADD" and answers[key] then answers[key] = nil end -- entries are not stored
    end
    if WRITES_SEVERAL[name] then
      for index = 1, select("#", ...) do
        local other = select(index, ...)
        if answers[other] then answers[other] = nil end
      end
    end
    return commands[name](key, ...)
  end

  function redis.forget() answers = {} end

  function redis.spare(key) queue_keys[key] = true end

  return redis
end

-- Commands by name, each fetched from Python when it is first used.
local function commands_from(find_command)
  return setmetatable({}, {
    __index = function(commands, name)
      local command, kind = find_command(name)
      if kind == "list" or kind == "short list" then -- its items come one by one, unless there are very many
        commands[name] = function(...)
          local items = { command(...) }
          return type(items[1]) == "table" and items[1] or items
        end
      elseif kind == "entry" then
        commands[name] = function(key, first, ...)
          local _, a, _, b, _, c = select(first == "*" and 1 or 4, ...) -- after MAXLEN ~ N
          return command(key, a, b, c)
        end
      else
        commands[name] = command
      end
      return commands[name]
    end,
  })
end

-- The `redis` table.
function runtime.library(find_command, error_reply, spares_repeats)
  local commands = commands_from(find_command)
  local redis, read_hash = sparing(commands), commands.HGETALL
  function commands.HGETALL(key)
    if redis.forwards_hash then return commands.HOLD(key) or {} end
    return read_hash(key)
  end
  function redis.pcall(...)
    local ok, reply = pcall(redis.call, ...)
    if ok then return reply end
    return { err = error_reply(reply) }
  end
  if not spares_repeats then redis.spare = function() end end
  return redis
end

-- A function of (subject, ...ARGV). Each key is a string, or the parts around the subject.
-- A short list is returned as true and its items, which spares Python a look at each.
function runtime.prepare(compiled, redis, forwards_hash, ...)
  local script, keys, slots = compiled(redis, cjson, cmsgpack), { ... }, {}
  for index, key in ipairs(keys) do
    if type(key) == "table" then slots[#slots + 1] = { index, key[1], key[2] } else redis.spare(key) end
  end
  return function(subject, ...)
    for index = 1, #slots do
      local slot = slots[index]
      keys[slot[1]] = slot[2] .. subject .. slot[3]
    end
    redis.forwards_hash = forwards_hash
    local reply = script(keys, { ... })
    if type(reply) ~= "table" or #reply == 0 or #reply > 1000 then return reply end
    if forwards_hash and type(reply[1]) == "table" then reply[1] = true end
    return true, unpack(reply)
  end
end

return runtime
