-- Redis's cjson library. Decoding is done in Python. `null` stands for JSON's null.
local decode_in_python, null = ...

local concat, find, format, gsub = table.concat, string.find, string.format, string.gsub
local pairs, type = pairs, type
local new_table = rawget(_G, "jit") and require("table.new") or function() return {} end

local ESCAPES = {
  ['"'] = '\\"', ["\\"] = "\\\\", ["/"] = "\\/", ["\127"] = "\\u007f",
  ["\b"] = "\\b", ["\f"] = "\\f", ["\n"] = "\\n", ["\r"] = "\\r", ["\t"] = "\\t",
}
for code = 0, 31 do
  local character = string.char(code)
  ESCAPES[character] = ESCAPES[character] or format("\\u%04x", code)
end

-- Jobs repeat the same names and values, so the quoted form of each short string is cached.
local quoted, cached = {}, 0

local function quote(text)
  local result = '"' .. (find(text, '[%c"\\/]') and gsub(text, '[%c"\\/]', ESCAPES) or text) .. '"'
  if #text < 100 then
    if cached == 1000 then quoted, cached = {}, 0 end
    quoted[text], cached = result, cached + 1
  end
  return result
end

-- The length of a table whose keys are all positive integers, or else 0.
local function array_length(value)
  local length = 0
  for key in pairs(value) do
    if type(key) ~= "number" or key < 1 or key % 1 ~= 0 then return 0 end
    if key > length then length = key end
  end
  return length
end

local function encode(value)
  local kind = type(value)
  if kind == "string" then
    return quoted[value] or quote(value)
  elseif kind == "number" then
    if value - value ~= 0 then error("Cannot serialise number: must not be NaN or Inf") end
    return format("%.14g", value)
  elseif kind == "boolean" then
    return value and "true" or "false"
  elseif value == nil or value == null then
    return "null"
  elseif kind ~= "table" then
    error("Cannot serialise " .. kind .. ": type not supported")
  end
  local parts, count = new_table(4, 0), array_length(value)
  if count > 0 then
    for index = 1, count do parts[index] = encode(value[index]) end
    return "[" .. concat(parts, ",") .. "]"
  end
  for key, item in pairs(value) do
    count = count + 1
    parts[count] = (quoted[key] or quote(tostring(key))) .. ":" .. encode(item)
  end
  -- The keys are sorted, since the order of pairs() differs from process to process.
  if count > 2 then
    table.sort(parts)
  elseif count == 2 and parts[2] < parts[1] then
    parts[1], parts[2] = parts[2], parts[1]
  end
  return "{" .. concat(parts, ",") .. "}"
end

local function copy(value)
  local result = new_table(0, 4)
  for key, item in pairs(value) do result[key] = type(item) == "table" and copy(item) or item end
  return result
end

-- Siblings all decode the same parent, and a call into Python costs as much as ten commands, so
-- short documents are cached. A script gets a copy, since it may edit the table.
local documents, document_count = {}, 0

local function decode(text)
  if documents[text] then return copy(documents[text]) end
  local document = decode_in_python(text)
  if type(document) == "table" and #text <= 200 then
    if document_count == 250 then documents, document_count = {}, 0 end
    documents[text], document_count = copy(document), document_count + 1
  end
  return document
end

return { decode = decode, encode = encode, null = null }
