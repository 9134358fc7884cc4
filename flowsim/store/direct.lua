-- Calls Python through its C API, with LuaJIT's foreign function interface.
--
-- A job sends about 40 commands, and through lupa the crossings would cost more than everything
-- else. Nothing here knows Redis: it only turns values into Python's and back. A Python object is
-- held as its address, which fits in a Lua number.
-- `python` has the addresses of the API's functions, and of a few objects.
local python, as_string = ...

local ffi = require("ffi")
local tonumber, type = tonumber, type

local function api(name, result, parameters)
  return ffi.cast(("%s (*)(%s)"):format(result, parameters or "void"), python[name])
end

local OBJECT = "intptr_t"
local acquire_gil, release_gil = api("PyGILState_Ensure", "int"), api("PyGILState_Release", "void", "int")
local disable_gc, enable_gc = api("PyGC_Disable", "int"), api("PyGC_Enable", "int")
local add_reference, release = api("Py_IncRef", "void", OBJECT), api("Py_DecRef", "void", OBJECT)
local vectorcall = api("PyObject_Vectorcall", OBJECT, "intptr_t, intptr_t*, size_t, void*")
local fetch_error = api("PyErr_Fetch", "void", "intptr_t*, intptr_t*, intptr_t*")
local normalize_error = api("PyErr_NormalizeException", "void", "intptr_t*, intptr_t*, intptr_t*")
local from_latin1 = api("PyUnicode_DecodeLatin1", OBJECT, "const char*, intptr_t, void*")
local from_utf8 = api("PyUnicode_DecodeUTF8", OBJECT, "const char*, intptr_t, const char*")
local as_utf8 = api("PyUnicode_AsUTF8AndSize", "const char*", "intptr_t, intptr_t*")
local as_latin1 = api("PyUnicode_AsLatin1String", OBJECT, OBJECT)
local string_length = api("PyUnicode_GetLength", "intptr_t", OBJECT)
local bytes_of = api("PyBytes_AsString", "const char*", OBJECT)
local new_integer, as_number = api("PyLong_FromLongLong", OBJECT, "int64_t"), api("PyLong_AsDouble", "double", OBJECT)
local new_list, list_length = api("PyList_New", OBJECT, "intptr_t"), api("PyList_Size", "intptr_t", OBJECT)
local get_item = api("PyList_GetItem", OBJECT, "intptr_t, intptr_t")
local set_item = api("PyList_SetItem", "int", "intptr_t, intptr_t, intptr_t")

local NONE, INT, STR, LIST, TYPE_OFFSET = python.None, python.int, python.str, python.list, python.type_offset
local POINTER = ffi.typeof("intptr_t*")

local MOST_ARGUMENTS = 250
local MOST_CACHED_STRINGS, MOST_CACHED_BYTES = 1000, 2 ^ 20

local arguments, size = ffi.new("intptr_t[?]", MOST_ARGUMENTS), ffi.new("intptr_t[1]")

-- Python's string for each recent argument. Keys and field names come again and again, so this
-- spares Python making and hashing them, and lets jobs share one object for equal values.
local strings, cached, cached_bytes = {}, 0, 0
local owned = ffi.new("intptr_t[?]", MOST_CACHED_STRINGS + MOST_ARGUMENTS)

local function forget_strings()
  for index = 0, cached - 1 do release(owned[index]) end
  strings, cached, cached_bytes = require("table.new")(0, MOST_CACHED_STRINGS), 0, 0
end

local function is_ascii(object)
  as_utf8(object, size)
  return size[0] == string_length(object)
end

local function text_of(object)
  local utf8 = as_utf8(object, size)
  if size[0] == string_length(object) then return ffi.string(utf8, size[0]) end
  local encoded = as_latin1(object)
  local text = ffi.string(bytes_of(encoded), string_length(object))
  release(encoded)
  return text
end

-- A command's reply, as Redis gives it to a script.
local function to_lua(object)
  if object == NONE then return false end
  local kind = ffi.cast(POINTER, object + TYPE_OFFSET)[0]
  if kind == INT then return as_number(object) end
  if kind == STR then return text_of(object) end
  if kind ~= LIST then return { ok = text_of(object) } end
  local items = {}
  for index = 1, tonumber(list_length(object)) do
    local item = get_item(object, index - 1)
    items[index] = ffi.cast(POINTER, item + TYPE_OFFSET)[0] == STR and text_of(item) or to_lua(item)
  end
  return items
end

-- Appends an object to a Python list, given the list's `append`, and gives up this reference to it.
local function hand_over(append, object)
  arguments[0] = object
  release(vectorcall(append, arguments, 1, nil))
  release(object)
end

local function cache(text)
  local object = tonumber(from_latin1(text, #text, nil))
  owned[cached], cached, cached_bytes = object, cached + 1, cached_bytes + #text
  strings[text] = object
  return object
end

local function put(index, word)
  if type(word) ~= "string" then word = as_string(word) end
  arguments[index] = strings[word] or cache(word)
end

-- Four at a time, since a table of them all would be much of a script's garbage.
local function put_all(index, count, a, b, c, d, ...)
  put(index, a)
  if count > 1 then put(index + 1, b) end
  if count > 2 then put(index + 2, c) end
  if count > 3 then put(index + 3, d) end
  if count > 4 then return put_all(index + 4, count - 4, ...) end
end

local function finish(command, count, append)
  local result = vectorcall(command, arguments, count, nil)
  if result == 0 then
    local parts = ffi.new("intptr_t[3]")
    fetch_error(parts, parts + 1, parts + 2)
    normalize_error(parts, parts + 1, parts + 2)
    release(parts[0])
    release(parts[2])
    return hand_over(append, parts[1])
  end
  local reply = to_lua(result)
  release(result)
  return reply
end

local direct = { MOST_ARGUMENTS = MOST_ARGUMENTS }

-- Calls a command. Gives nil if it raised an exception, which is then handed to `append`.
function direct.call(command, append, count, ...)
  if cached > MOST_CACHED_STRINGS or cached_bytes > MOST_CACHED_BYTES then forget_strings() end
  if count > 0 then put_all(0, count, ...) end
  return finish(command, count, append)
end

-- Whether a reply has only strings, integers, false, and lists of those, two deep.
local function is_simple(list, depth)
  if type(list) ~= "table" or getmetatable(list) or list.ok or list.err then return false end
  for _, item in ipairs(list) do
    local kind = type(item)
    if not (kind == "string" or item == false or kind == "number" and item % 1 == 0 and item < 2 ^ 62
      and item > -2 ^ 62 or depth > 1 and is_simple(item, depth - 1)) then
      return false
    end
  end
  return true
end

local function to_python(list, as_text)
  local count = 0
  while list[count + 1] ~= nil do count = count + 1 end
  local result = new_list(count)
  for index = 1, count do
    local item, object = list[index], NONE
    if type(item) == "string" then
      object = strings[item]
      if object and (not as_text or is_ascii(object)) then
        add_reference(object)
      else
        object = as_text and from_utf8(item, #item, "replace") or from_latin1(item, #item, nil)
      end
    elseif item then
      object = type(item) == "number" and new_integer(item) or to_python(item, as_text)
    else
      add_reference(NONE)
    end
    set_item(result, index - 1, object)
  end
  return result
end

-- Runs a script with Python's lock held, and gives what `pcall` does. A simple list is handed to
-- `append` instead, since Python is slow to read a table.
--
-- Python's collector is off meanwhile. It could free one of lupa's objects, which would touch this
-- interpreter's stack in the middle of a foreign call.
function direct.run(script, keys, args, as_text, append)
  local state = acquire_gil()
  local was_collecting = disable_gc()
  local ok, reply = pcall(script, keys, args)
  if ok and is_simple(reply, 2) then reply = hand_over(append, to_python(reply, as_text)) end
  if was_collecting == 1 then enable_gc() end
  release_gil(state)
  return ok, reply
end

return direct
