-- Runs before each script on fakeredis and on a server, and stands in for `redis`.
-- It keeps a run's keys under one namespace, expires them by the virtual clock, sorts what
-- would come in hash order, and logs writes. ARGV is: namespace, time, key count, keys, args.
local server = redis
local namespace, now = ARGV[1], tonumber(ARGV[2])
local registry, deadlines = namespace .. "registry", namespace .. "deadlines"
local prefix = namespace .. ":"
local fields, deleted_fields, entries, changes = {}, {}, {}, {} -- as in WriteLog
local written, written_keys = {}, {}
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
    written_keys[#written_keys + 1] = prefix .. key
  end
  return send(name, prefix .. key, ...)
end

local function expire_in(key, milliseconds)
  send("ZADD", deadlines, now + tonumber(milliseconds), prefix .. key)
end

-- Compares strings by their bytes. Lua's own comparison would follow the server's locale.
local function before(a, b)
  for index = 1, math.min(#a, #b) do
    local x, y = a:byte(index), b:byte(index)
    if x ~= y then return x < y end
  end
  return #a < #b
end

local commands = {}

for _, name in ipairs({ "INCR", "SADD" }) do
  commands[name] = function(...) return write(name, ...) end
end

local function words(...)
  local all = { ... }
  for index, word in ipairs(all) do
    if type(word) == "number" then all[index] = string.format("%.17g", word) end
  end
  return all
end

for _, name in ipairs({ "HSET", "HMSET" }) do
  commands[name] = function(key, ...)
    local reply = write(name, key, ...)
    fields[#fields + 1] = { key, words(...) }
    return reply
  end
end

function commands.HINCRBY(key, name, step)
  local total = write("HINCRBY", key, name, step)
  fields[#fields + 1] = { key, words(name, total) }
  return total
end

function commands.HDEL(key, ...)
  local before = #deleted_fields
  for _, name in ipairs(words(...)) do
    if send("HDEL", prefix .. key, name) == 1 then deleted_fields[#deleted_fields + 1] = { key, name } end
  end
  local deleted = #deleted_fields - before
  if deleted > 0 and send("EXISTS", prefix .. key) == 0 then changes[#changes + 1] = { key, {} } end
  return deleted
end

for _, name in ipairs({ "LPUSH", "RPUSH" }) do
  commands[name] = function(key, ...)
    local length = write(name, key, ...)
    for _, member in ipairs(words(...)) do changes[#changes + 1] = { key, member } end
    return length
  end
end

function commands.RPOPLPUSH(source, target)
  local member = send("RPOPLPUSH", prefix .. source, prefix .. target)
  if member then
    write("TYPE", target)
    changes[#changes + 1] = { target, member }
  end
  return member
end

function commands.ZADD(key, score, member)
  local old = tonumber(score) and send("ZSCORE", prefix .. key, member)
  local added = write("ZADD", key, score, member)
  if tonumber(old) ~= tonumber(score) then changes[#changes + 1] = words(key, member) end
  return added
end

function commands.XADD(key, ...)
  local id = write("XADD", key, ...)
  entries[#entries + 1] = { key, words(select(... == "*" and 2 or 5, ...)) } -- the fields follow "*"
  return id
end

function commands.DEL(...)
  local deleted = 0
  for _, key in ipairs({ ... }) do
    local kind = send("TYPE", prefix .. key).ok
    if kind == "hash" then changes[#changes + 1] = { key, send("HGETALL", prefix .. key) } end
    if kind ~= "none" then
      deleted = deleted + send("DEL", prefix .. key)
      send("ZREM", deadlines, prefix .. key)
      send("SREM", registry, prefix .. key)
    end
  end
  return deleted
end

function commands.RENAME(source, target)
  local reply = send("RENAME", prefix .. source, prefix .. target)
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
  if only_new and send("EXISTS", prefix .. key) == 1 then return false end
  if ttl then expire_in(key, ttl) elseif not keep_ttl then commands.PERSIST(key) end
  return write("SET", key, value)
end

function commands.PEXPIRE(key, ttl)
  if send("EXISTS", prefix .. key) == 0 then return 0 end
  if tonumber(ttl) > 0 then expire_in(key, ttl) else commands.DEL(key) end
  return 1
end

function commands.PERSIST(key) return send("ZREM", deadlines, prefix .. key) end

function commands.PTTL(key)
  local deadline = send("ZSCORE", deadlines, prefix .. key)
  return deadline and tonumber(deadline) - now or send("PTTL", prefix .. key)
end

function commands.SMEMBERS(key)
  local members = send("SMEMBERS", prefix .. key)
  table.sort(members, before)
  return members
end

function commands.HGETALL(key)
  local reply, names, values = send("HGETALL", prefix .. key), {}, {}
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
  return send(name, prefix .. key, ...)
end

function redis.pcall(...)
  local ok, reply = pcall(redis.call, ...)
  if ok then return reply end
  return { err = reply }
end

-- Runs a script. Returns {error or false, reply, the write log, how many commands this file added}.
local function run(script)
  for _, key in ipairs(send("ZRANGEBYSCORE", deadlines, "-inf", now)) do
    commands.DEL(key:sub(#prefix + 1))
  end
  local keys, args, key_count = {}, {}, tonumber(ARGV[3])
  for index = 1, key_count do keys[index] = ARGV[3 + index] end
  for index = 1, #ARGV - 3 - key_count do args[index] = ARGV[3 + key_count + index] end
  local ok, reply = pcall(script, keys, args)
  for _, key in ipairs(written_keys) do send("SADD", registry, key) end
  local log = { fields, deleted_fields, entries, changes }
  return { not ok and tostring(reply), ok and reply or false, log, extra_commands }
end
