-- Runs before each script on fakeredis and on a server, and stands in for `redis`.
-- It keeps a run's keys under one namespace, expires them by the virtual clock, sorts what
-- would come in hash order, and notes writes. ARGV is: namespace, time, key count, keys, args.
local server = redis
local namespace, now = ARGV[1], tonumber(ARGV[2])
local registry, deadlines = namespace .. "registry", namespace .. "deadlines"
local stem = namespace .. ":"
local entries, changes, written, written_keys = {}, {}, {}, {}
local extra_commands = 0

local function send(...)
  extra_commands = extra_commands + 1
  local reply = server.pcall(...)
  if type(reply) == "table" and reply.err then error(reply.err, 0) end
  return reply
end

local function write(name, key, ...)
  if not written[key] then
    written[key] = true
    written_keys[#written_keys + 1] = stem .. key
  end
  return send(name, stem .. key, ...)
end

local function expire_in(key, milliseconds)
  send("ZADD", deadlines, now + tonumber(milliseconds), stem .. key)
end

-- Lua's own comparison follows the server's locale.
local function before(a, b)
  for index = 1, math.min(#a, #b) do
    local x, y = a:byte(index), b:byte(index)
    if x ~= y then return x < y end
  end
  return #a < #b
end

local commands = {}

for _, name in ipairs({ "HSET", "HMSET", "HINCRBY", "INCR", "SADD" }) do
  commands[name] = function(...) return write(name, ...) end
end

for _, name in ipairs({ "LPUSH", "RPUSH" }) do
  commands[name] = function(key, ...)
    local length = write(name, key, ...)
    for _, member in ipairs({ ... }) do changes[#changes + 1] = { key, member } end
    return length
  end
end

function commands.RPOPLPUSH(source, target)
  local member = send("RPOPLPUSH", stem .. source, stem .. target)
  if member then
    write("TYPE", target)
    changes[#changes + 1] = { target, member }
  end
  return member
end

function commands.ZADD(key, score, member)
  local added = write("ZADD", key, score, member)
  changes[#changes + 1] = { key, member }
  return added
end

function commands.XADD(key, ...)
  local id, words = write("XADD", key, ...), { ... }
  local at = words[1] == "*" and 3 or 6
  entries[#entries + 1] = { key, words[at], words[at + 2] or false, words[at + 4] or false }
  return id
end

function commands.DEL(...)
  local deleted = 0
  for _, key in ipairs({ ... }) do
    local kind = send("TYPE", stem .. key).ok
    if kind == "hash" then changes[#changes + 1] = { key } end
    if kind ~= "none" then
      deleted = deleted + send("DEL", stem .. key)
      send("ZREM", deadlines, stem .. key)
      send("SREM", registry, stem .. key)
    end
  end
  return deleted
end

function commands.RENAME(source, target)
  local reply = send("RENAME", stem .. source, stem .. target)
  local ttl = commands.PERSIST(target) and commands.PTTL(source)
  commands.PERSIST(source)
  write("TYPE", target)
  if ttl > 0 then expire_in(target, ttl) end
  return reply
end

function commands.SET(key, value, ...)
  local options, ttl, keep_ttl, only_new = { ... }, nil, false, false
  for index, option in ipairs(options) do
    if option == "PX" then ttl = options[index + 1] end
    keep_ttl, only_new = keep_ttl or option == "KEEPTTL", only_new or option == "NX"
  end
  if ttl and tonumber(ttl) <= 0 then error("ERR invalid expire time in 'set' command", 0) end
  if only_new and send("EXISTS", stem .. key) == 1 then return false end
  if ttl then expire_in(key, ttl) elseif not keep_ttl then commands.PERSIST(key) end
  return write("SET", key, value)
end

function commands.PEXPIRE(key, ttl)
  if send("EXISTS", stem .. key) == 0 then return 0 end
  if tonumber(ttl) > 0 then expire_in(key, ttl) else commands.DEL(key) end
  return 1
end

function commands.PERSIST(key) return send("ZREM", deadlines, stem .. key) end

function commands.PTTL(key)
  local deadline = send("ZSCORE", deadlines, stem .. key)
  return deadline and tonumber(deadline) - now or send("PTTL", stem .. key)
end

function commands.SMEMBERS(key)
  local members = send("SMEMBERS", stem .. key)
  table.sort(members, before)
  return members
end

function commands.HGETALL(key)
  local reply, names, values = send("HGETALL", stem .. key), {}, {}
  for index = 1, #reply, 2 do
    names[#names + 1], values[reply[index]] = reply[index], reply[index + 1]
  end
  table.sort(names, before)
  for index, name in ipairs(names) do reply[2 * index - 1], reply[2 * index] = name, values[name] end
  return reply
end

local redis = {}

function redis.call(name, key, ...)
  extra_commands = extra_commands - 1
  local command = commands[name:upper()]
  if command then return command(key, ...) end
  return send(name, stem .. key, ...)
end

function redis.pcall(...)
  local ok, reply = pcall(redis.call, ...)
  if ok then return reply end
  return { err = reply }
end

-- Returns {error or false, reply, stream entries, changes, commands that this file added}.
local function run(script)
  for _, key in ipairs(send("ZRANGEBYSCORE", deadlines, "-inf", now)) do
    commands.DEL(key:sub(#stem + 1))
  end
  local keys, args, key_count = {}, {}, tonumber(ARGV[3])
  for index = 1, key_count do keys[index] = ARGV[3 + index] end
  for index = 1, #ARGV - 3 - key_count do args[index] = ARGV[3 + key_count + index] end
  local ok, reply = pcall(script, keys, args)
  for _, key in ipairs(written_keys) do send("SADD", registry, key) end
  return { not ok and tostring(reply), ok and reply or false, entries, changes, extra_commands }
end
