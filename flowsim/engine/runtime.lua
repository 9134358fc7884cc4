-- What Redis gives a script (redis, cjson, cmsgpack), over commands written in Python.
local decode_json = ...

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
-- encoded or decoded, so both results can be used again.
local encoded = setmetatable({}, { __mode = "k" })
local decoded = setmetatable({}, { __mode = "v" })

local cjson = {
  encode = function(value)
    if type(value) ~= "table" then return encode(value) end
    local json = encoded[value] or encode(value)
    encoded[value] = json
    return json
  end,
  decode = function(json)
    local value = decoded[json] or decode_json(json)
    if type(value) == "table" then decoded[json] = value end
    return value
  end,
}

-- Packed arguments arrive as tables already.
local cmsgpack = { unpack = function(value) return value end }

local runtime = {}

function runtime.compile(name, source)
  return assert(loadstring("local redis, cjson, cmsgpack, KEYS, ARGV = ...; " .. source, "=" .. name))
end

-- Returns the function that runs a script over these commands.
function runtime.connect(commands, protected_call)
  setmetatable(commands, {
    __index = function(_, name)
      return rawget(commands, name:upper()) or error("ERR unknown command '" .. name .. "'", 0)
    end,
  })
  local redis = { pcall = protected_call }
  function redis.call(name, ...) return commands[name](...) end
  return function(script, keys, args) return script(redis, cjson, cmsgpack, keys, args) end
end

function runtime.list(...) return { ... } end

-- The items of a list of strings, or nothing if it is anything else.
function runtime.strings(list)
  local length = #list
  if length < 2 or length > 1000 then return end
  for index = 1, length do
    if type(list[index]) ~= "string" then return end
  end
  return unpack(list)
end

return runtime
