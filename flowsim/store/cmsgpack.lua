-- The part of Redis's cmsgpack library that BullMQ's scripts use: unpack.
local byte, sub = string.byte, string.sub

local function unsigned(data, at, size)
  local value = 0
  for index = at, at + size - 1 do value = value * 256 + byte(data, index) end
  return value
end

local function signed(data, at, size)
  if byte(data, at) < 128 then return unsigned(data, at, size) end
  local complement = 0
  for index = at, at + size - 1 do complement = complement * 256 + 255 - byte(data, index) end
  return -complement - 1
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

local read

local function array(data, at, length)
  local items = {}
  for index = 1, length do items[index], at = read(data, at) end
  return items, at
end

local function map(data, at, length)
  local items = {}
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

return { unpack = function(data) return (read(data, 1)) end }
