-- Calls Python through its C API, with LuaJIT's foreign function interface (FFI).
--
-- A job sends about 40 commands, and through lupa the crossings would cost more than everything
-- else. Nothing here knows Redis: it only turns values into Python's and back. A Python object is
-- held as its address, which fits in a Lua number.
-- `python` has the addresses of the API's functions and of a few objects, and `commands` those of
-- the commands. The other arguments are described in runtime.lua.
local python, commands, running, as_string, through_lupa = ...

local ffi, clear, new_table = require("ffi"), require("table.clear"), require("table.new")
local getmetatable, pcall, select, tonumber, type = getmetatable, pcall, select, tonumber, type

local function api(name, result, parameters)
  return ffi.cast(("%s (*)(%s)"):format(result, parameters or "void"), python[name])
end

local OBJECT = "intptr_t"
local acquire_gil, release_gil = api("PyGILState_Ensure", "int"), api("PyGILState_Release", "void", "int")
local disable_gc, enable_gc = api("PyGC_Disable", "int"), api("PyGC_Enable", "int")
local add_reference, release = api("Py_IncRef", "void", OBJECT), api("Py_DecRef", "void", OBJECT)
local vectorcall = api("PyObject_Vectorcall", OBJECT, "intptr_t, intptr_t*, size_t, void*")
local fetch_error = api("PyErr_Fetch", "void", "intptr_t*, intptr_t*, intptr_t*")
local clear_error = api("PyErr_Clear", "void")
local normalize_error = api("PyErr_NormalizeException", "void", "intptr_t*, intptr_t*, intptr_t*")
local from_latin1 = api("PyUnicode_DecodeLatin1", OBJECT, "const char*, intptr_t, void*")
local from_utf8 = api("PyUnicode_DecodeUTF8", OBJECT, "const char*, intptr_t, const char*")
local as_utf8 = api("PyUnicode_AsUTF8AndSize", "const char*", "intptr_t, intptr_t*")
local as_latin1 = api("PyUnicode_AsLatin1String", OBJECT, OBJECT)
local string_length = api("PyUnicode_GetLength", "intptr_t", OBJECT)
local bytes_of, bytes_length = api("PyBytes_AsString", "const char*", OBJECT), api("PyBytes_Size", "intptr_t", OBJECT)
local from_integer, as_number = api("PyLong_FromLongLong", OBJECT, "int64_t"), api("PyLong_AsDouble", "double", OBJECT)
local allocate_list, list_length = api("PyList_New", OBJECT, "intptr_t"), api("PyList_Size", "intptr_t", OBJECT)
local get_item = api("PyList_GetItem", OBJECT, "intptr_t, intptr_t")
local set_item = api("PyList_SetItem", "int", "intptr_t, intptr_t, intptr_t")
local append_item = api("PyList_Append", "int", "intptr_t, intptr_t")

local NONE, INT, STR, BYTES, LIST = python.None, python.int, python.str, python.bytes, python.list
local POINTER, TYPE_OFFSET = ffi.typeof("intptr_t*"), python.type_offset

local MOST_ARGUMENTS = 40
local MOST_CACHED_STRINGS, MOST_CACHED_BYTES, LONG_STRING = 450, 2 ^ 20, 200

local size, last_reply = ffi.new("intptr_t[1]"), ffi.new("intptr_t[1]")
local owned = ffi.new("intptr_t[?]", MOST_CACHED_STRINGS + MOST_ARGUMENTS + 1)

-- The FFI is slow outside a trace, and LuaJIT gives up on code that loops or branches in many ways.
-- So each use of it is a short, straight function, which gets a trace even if its caller does not.
-- The brackets around a returned call keep it from being a tail call, which would end that trace.

local function type_of(object) return (tonumber(ffi.cast(POINTER, object + TYPE_OFFSET)[0])) end

local function length_of(list) return (tonumber(list_length(list))) end

local function item_of(list, index)
  local item = tonumber(get_item(list, index))
  return item, (type_of(item))
end

local function read_number(object) return (as_number(object)) end

local function read_bytes(object) return (ffi.string(bytes_of(object), bytes_length(object))) end

-- Returns a string's UTF-8, and how many more bytes it has than characters (0 for ASCII).
local function read_utf8(object)
  local utf8 = as_utf8(object, size)
  if utf8 == nil then
    clear_error()
    error("a script was given something other than a string", 0)
  end
  return ffi.string(utf8, size[0]), (tonumber(size[0] - string_length(object)))
end

local function read_latin1(object)
  local encoded = as_latin1(object)
  local text = read_bytes(encoded)
  release(encoded)
  return text
end

local function own_string(text, place)
  owned[place] = from_latin1(text, #text, nil)
  return (tonumber(owned[place]))
end

local function utf8_length(object)
  as_utf8(object, size)
  return (tonumber(size[0]))
end

local function release_strings(count)
  for place = 0, count - 1 do release(owned[place]) end
end

local function new_list(length) return (tonumber(allocate_list(length))) end

local function put_list(list, index, item) set_item(list, index, item) end

local function put_shared(list, index, item)
  add_reference(item)
  set_item(list, index, item)
end

local function put_number(list, index, number) set_item(list, index, from_integer(number)) end

local function put_raw(list, index, text) set_item(list, index, from_latin1(text, #text, nil)) end

local function put_text(list, index, text) set_item(list, index, from_utf8(text, #text, "replace")) end

local function discard(object) release(object) end

local function hand_over(list, object)
  append_item(list, object)
  release(object)
end

local function hand_over_error(list)
  local parts = ffi.new("intptr_t[3]")
  fetch_error(parts, parts + 1, parts + 2)
  normalize_error(parts, parts + 1, parts + 2)
  release(parts[0])
  release(parts[2])
  hand_over(list, parts[1])
end

-- Keeps a command's reply until the next one, and gives it with its type. The type is false if the
-- command raised an exception.
local function keep_reply(object)
  release(last_reply[0])
  last_reply[0] = object
  object = tonumber(object)
  return object, object ~= 0 and type_of(object)
end

-- Python's collector is off during a script. It could free one of lupa's objects, which would
-- touch this interpreter's stack in the middle of a foreign call.
local function enter_python()
  local state = acquire_gil()
  return state, (disable_gc())
end

local function resume_collecting() enable_gc() end

local function leave_python(state)
  release(last_reply[0])
  last_reply[0] = 0
  release_gil(state)
end

-- Python's string for each recent argument. Keys and field names come again and again, so this
-- spares Python making and hashing them, and lets jobs share one object for equal values.
local strings, maybe_not_ascii, cached, cached_bytes = new_table(0, MOST_CACHED_STRINGS), {}, 0, 0

local function cache(word)
  local text = type(word) == "string" and word or as_string(word)
  local object = own_string(text, cached)
  cached, cached_bytes = cached + 1, cached_bytes + #text
  if word == word then strings[word] = object end -- NaN cannot be a key
  if #text > LONG_STRING or utf8_length(object) ~= #text then maybe_not_ascii[text] = true end
  return object
end

local function make_room()
  if cached <= MOST_CACHED_STRINGS and cached_bytes <= MOST_CACHED_BYTES then return end
  release_strings(cached)
  clear(strings)
  clear(maybe_not_ascii)
  cached, cached_bytes = 0, 0
end

local function read_raw(object)
  local text, extra_bytes = read_utf8(object)
  return extra_bytes > 0 and read_latin1(object) or text
end

-- A command's reply, as Redis gives it to a script.
local function to_lua(object, kind)
  if kind == INT then return read_number(object) end
  if object == NONE then return false end
  if kind == LIST then
    local length = length_of(object)
    local items = new_table(length, 0)
    for index = 1, length do items[index] = to_lua(item_of(object, index - 1)) end
    return items
  end
  local text = read_raw(object)
  return kind == STR and text or { ok = text }
end

-- Copies a script's input from a Python list to a table that starts at index 0.
local function read_arguments(list)
  local length = length_of(list)
  local items = new_table(length, 0)
  for index = 0, length - 1 do
    local item, kind = item_of(list, index)
    items[index] = kind == BYTES and read_bytes(item) or read_raw(item)
  end
  return items
end

-- Converts a script's reply to a Python list. Returns nil unless the table holds only strings,
-- integers, false, and lists of those.
local function to_python(items, as_text, depth)
  if depth == 0 or getmetatable(items) or items.ok or items.err then return nil end
  local length = #items
  local list = new_list(length)
  for index = 0, length - 1 do
    local item = items[index + 1]
    local object = type(item) == "string" and strings[item]
    if object and not (as_text and maybe_not_ascii[item]) then
      put_shared(list, index, object)
    elseif type(item) == "string" then
      (as_text and put_text or put_raw)(list, index, item)
    elseif item == false then
      put_shared(list, index, NONE)
    elseif type(item) == "number" and item % 1 == 0 and item < 2 ^ 62 and item > -2 ^ 62 then
      put_number(list, index, item)
    else
      object = type(item) == "table" and to_python(item, as_text, depth - 1)
      if not object then return discard(list) end
      put_list(list, index, object)
    end
  end
  return list
end

-- The template of a function that sends one command. Each number of arguments gets its own copy,
-- since LuaJIT cannot trace `...`. `$(x#)` stands for x1, x2 and so on. A command that raises an
-- exception is sent again through lupa, which turns that into a reply.
local SENDER = [[
  local ffi, vectorcall, running, strings, cache, make_room, keep_reply, to_lua, hand_over_error, through_lupa = ...
  local slots = ffi.new("intptr_t[?]", $count + 1)
  local function call(command $(, a#))
    slots[0] = running.target $(; slots[#] = a#)
    return keep_reply(vectorcall(command, slots, $count + 1, nil))
  end
  return function(command)
    return function(name $(, a#))
      make_room()
      local reply, kind = call(command $(, strings[a#] or cache(a#)))
      if kind then return to_lua(reply, kind) end
      hand_over_error(running.list)
      return through_lupa(name $(, a#))
    end
  end
]]

-- Room is made for the keys up to MOST_ARGUMENTS, since other numbers are slow to look up.
local function lazy_table(make)
  return setmetatable(new_table(MOST_ARGUMENTS, 0), {
    __index = function(made, key)
      local value = make(key)
      if key ~= nil and key == key then made[key] = value end
      return value
    end,
  })
end

local sender_makers = lazy_table(function(count)
  local source = SENDER:gsub("$count", count):gsub("$(%b())", function(part)
    local copies = {}
    for number = 1, count do copies[number] = part:sub(2, -2):gsub("#", number) end
    return table.concat(copies)
  end)
  return loadstring(source, "=sender")(
    ffi, vectorcall, running, strings, cache, make_room, keep_reply, to_lua, hand_over_error, through_lupa
  )
end)

-- The function that sends each command, by its name as the script spells it and its argument count.
local senders = lazy_table(function(name)
  local command = type(name) == "string" and commands[name:upper()]
  return lazy_table(function(count)
    return command and count <= MOST_ARGUMENTS and sender_makers[count](command) or through_lupa
  end)
end)

local direct = {}

-- This is `redis.call`. It makes no tail call, since a trace can end here but not in a script.
function direct.call(name, ...)
  if running.target == NONE then return (through_lupa(name, ...)) end
  return (senders[name][select("#", ...)](name, ...))
end

-- Runs a script with the GIL held, and returns what `pcall` does. Python's list for the call starts
-- with the script's input and its commands' target. A simple reply is appended to that list instead
-- of being returned, since Python is slow to read a Lua table.
function direct.run(script, as_text)
  local state, was_collecting = enter_python()
  local list = running.list
  running.target = item_of(list, 1)
  local ok, reply = pcall(read_arguments, (item_of(list, 0)))
  if ok then ok, reply = pcall(script, reply) end
  local simple = ok and type(reply) == "table" and to_python(reply, as_text, 2)
  if simple then reply = hand_over(list, simple) end
  if was_collecting == 1 then resume_collecting() end
  leave_python(state)
  return ok, reply
end

return direct
