-- Redis's cmsgpack library: pack and unpack.
local byte, char, floor, sub = string.byte, string.char, math.floor, string.sub

-- Reads a big-endian integer. Eight bytes are read as two halves, so the result is rounded only once.
local function unsigned(data, at, size)
  if size == 8 then return unsigned(data, at, 4) * 2 ^ 32 + unsigned(data, at + 4, 4) end
  local value = 0
  for index = at, at + size - 1 do value = value * 256 + byte(data, index) end
  return value
end

local function signed(data, at, size)
  if size == 8 then return signed(data, at, 4) * 2 ^ 32 + unsigned(data, at + 4, 4) end
  return unsigned(data, at, size) - (byte(data, at) < 128 and 0 or 256 ^ size)
end

local function float(data, at, size, exponent_bits)
  local head = unsigned(data, at, 2)
  local sign = head < 32768 and 1 or -1
  local spare = 2 ^ (15 - exponent_bits)
  local exponent = math.floor(head % 32768 / spare)
  local fraction = (head % spare + unsigned(data, at + 2, size - 2) / 256 ^ (size - 2)) / spare
  local bias = 2 ^ (exponent_bits - 1) - 1
  if exponent == 2 * bias + 1 then return fraction == 0 and sign * math.huge or 0 / 0 end
  if exponent == 0 then return sign * math.ldexp(fraction, 1 - bias) end
  return sign * math.ldexp(1 + fraction, exponent - bias)
end

-- LuaJIT can make a table at its full size. Elsewhere, to read an unknown global may be an error.
local new_table = rawget(_G, "jit") and require("table.new") or function() return {} end

local read

local function array(data, at, length)
  local items = new_table(length, 0)
  for index = 1, length do items[index], at = read(data, at) end
  return items, at
end

local function map(data, at, length)
  local items = new_table(0, length)
  for _ = 1, length do
    local key
    key, at = read(data, at)
    items[key], at = read(data, at)
  end
  return items, at
end

local SIZES = { [0] = 1, 2, 4, 8 }

-- The value that starts at this position, and the position after it.
function read(data, at)
  local tag = byte(data, at)
  at = at + 1
  if tag < 0x80 then return tag, at end
  if tag < 0x90 then return map(data, at, tag - 0x80) end
  if tag < 0xa0 then return array(data, at, tag - 0x90) end
  if tag < 0xc0 then return sub(data, at, at + tag - 0xa1), at + tag - 0xa0 end
  if tag == 0xc0 then return nil, at end
  if tag == 0xc2 or tag == 0xc3 then return tag == 0xc3, at end
  if tag >= 0xe0 then return tag - 256, at end
  if tag >= 0xdc then
    local size = SIZES[tag % 2 + 1]
    return (tag < 0xde and array or map)(data, at + size, unsigned(data, at, size))
  end
  if tag >= 0xd9 then
    local size = SIZES[tag - 0xd9]
    local after = at + size + unsigned(data, at, size)
    return sub(data, at + size, after - 1), after
  end
  if tag >= 0xcc and tag <= 0xd3 then
    local size = SIZES[tag % 4]
    return (tag < 0xd0 and unsigned or signed)(data, at, size), at + size
  end
  if tag == 0xca then return float(data, at, 4, 8), at + 4 end
  if tag == 0xcb then return float(data, at, 8, 11), at + 8 end
  error("Bad data format in input.")
end

local function unpack_from(data, at)
  if at > #data then return end
  local value, after = read(data, at)
  return value, unpack_from(data, after)
end

-- Writes a big-endian integer, in two's complement if it is negative.
local function bytes(number, size)
  return size == 0 and "" or bytes(floor(number / 256), size - 1) .. char(number % 256)
end

-- Writes a tag and a number in the smallest of SIZES[first..last] that holds it. `tag` belongs to
-- the first size, and each larger size has the next tag.
local function sized(number, tag, first, last)
  for index = first, last do
    local limit = 256 ^ SIZES[index]
    if index == last or (number >= 0 and number < limit) or (number < 0 and -number <= limit / 2) then
      return char(tag + index - first) .. bytes(number, SIZES[index])
    end
  end
end

local function pack_float(number)
  if number ~= number then return "\202\255\192\0\0" end
  local sign, size = number < 0 and 1 or 0, math.abs(number)
  if size == math.huge then return "\202" .. bytes((sign * 256 + 255) * 2 ^ 23, 4) end
  local fraction, exponent = math.frexp(size)
  if fraction * 2 ^ 24 % 1 == 0 and exponent > -126 and exponent <= 128 then
    return "\202" .. bytes((sign * 256 + exponent + 125 + fraction * 2) * 2 ^ 23, 4)
  end
  local tiny = size * 2 ^ 149
  if tiny < 2 ^ 23 and tiny % 1 == 0 then return "\202" .. bytes(sign * 2 ^ 31 + tiny, 4) end
  local mantissa = exponent > -1022 and (fraction * 2 - 1) * 2 ^ 52 or math.ldexp(size, 1074)
  local head = (sign * 2048 + math.max(exponent + 1022, 0)) * 16 + floor(mantissa / 2 ^ 48)
  return "\203" .. bytes(head, 2) .. bytes(mantissa % 2 ^ 48, 6)
end

local function pack(value)
  local kind = type(value)
  if kind == "string" then
    return (#value < 32 and char(0xa0 + #value) or sized(#value, 0xd9, 0, 2)) .. value
  elseif kind == "boolean" then
    return value and "\195" or "\194"
  elseif kind == "number" then
    if value % 1 ~= 0 or value >= 2 ^ 63 or value < -2 ^ 63 then return pack_float(value) end
    if value >= -32 and value < 128 then return char(value % 256) end
    return sized(value, value < 0 and 0xd0 or 0xcc, 0, 3)
  elseif kind ~= "table" then
    return "\192"
  end
  local parts, count, is_array = {}, 0, true
  for _ in pairs(value) do
    count = count + 1
    is_array = is_array and value[count] ~= nil
  end
  if is_array then
    for index = 1, count do parts[index] = pack(value[index]) end
  else
    for key, item in pairs(value) do parts[#parts + 1] = pack(key) .. pack(item) end
    table.sort(parts) -- the order of pairs() differs from process to process
  end
  local short, long = is_array and 0x90 or 0x80, is_array and 0xdc or 0xde
  return (count < 16 and char(short + count) or sized(count, long, 1, 2)) .. table.concat(parts)
end

local function pack_all(value, ...)
  return pack(value) .. (select("#", ...) > 0 and pack_all(...) or "")
end

return { pack = pack_all, unpack = function(data) return unpack_from(data, 1) end }
