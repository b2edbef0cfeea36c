-- The lease model: who holds a lock, who waits for it, and who may enter.
-- docs/format.md describes the keys. Every script is safe to run twice.
--
-- KEYS[1]  the lock; its other keys add a suffix, so they share its cluster slot
-- KEYS[2]  the start of the keys that the locks of one shard share
--
-- A holder's record is "<owner> <token> <since> <json>". A "!" in place of the first space
-- means that an operator has told the holder to stop.

local lock, line, patience = KEYS[1], KEYS[1] .. ':line', KEYS[1] .. ':patience'
local OWNER_LENGTH = 32
-- Another client's release wakes nobody, so the first in line has to ask again.
local FOREIGN_RECHECK = 50
local LONGEST_PATIENCE = 15000

local function outlive(key, ttl)
  redis.call('PEXPIRE', key, math.max(redis.call('PTTL', key), ttl))
end

-- Anything but a holder's record is another client's, and has no owner.
local function parse(record, expires)
  local owner, mark, token, rest = string.match(record, '^([0-9a-f]+)([ !])(%d+) (%d+ {.*)$')
  return {
    record = record, expires = expires,
    owner = owner and #owner == OWNER_LENGTH and owner or nil,
    stopped = mark == '!', token = token, rest = rest,
  }
end

-- The live and lapsed entries and the limit; or nothing, unless the whole hash is a semaphore.
local function read_semaphore()
  local limit = tonumber(redis.call('HGET', lock, 'limit'))
  if not limit then return end
  local fields, live, lapsed = redis.call('HGETALL', lock), {}, {}
  for i = 1, #fields, 2 do
    if fields[i] ~= 'limit' then
      local expires, record = string.match(fields[i + 1], '^(%d+) (.*)$')
      local holder = record and parse(record, tonumber(expires))
      if not holder or holder.owner ~= fields[i] then return end
      table.insert(holder.expires > now() and live or lapsed, holder)
    end
  end
  if #live + #lapsed > 0 then return live, lapsed, limit end
end

-- The live holders, and the limit that they entered under. A mutex is a string, so that it
-- excludes any client's SET NX; a semaphore is a hash of "<expires> <record>" by owner.
-- Any other data counts as another client's mutex, and is left as it is.
local function holders()
  local kind = redis.call('TYPE', lock).ok
  if kind == 'none' then return {} end
  if kind == 'hash' then
    local live, lapsed, limit = read_semaphore()
    if live then
      for _, holder in ipairs(lapsed) do redis.call('HDEL', lock, holder.owner) end
      if #live == 0 then redis.call('DEL', lock) end
      return live, limit
    end
  end
  local record = kind == 'string' and redis.call('GET', lock) or ''
  return { parse(record, now() + redis.call('PTTL', lock)) }, 1
end

local function write_holder(owner, record, ttl, limit)
  if limit == 1 then
    redis.call('SET', lock, record, 'PX', ttl)
  else
    redis.call('HSET', lock, 'limit', limit, owner, string.format('%d %s', now() + ttl, record))
    outlive(lock, ttl)
  end
end

local function rewrite_holder(holder, record, limit)
  write_holder(holder.owner, record, math.max(holder.expires - now(), 1), limit)
end

local function find_holder(held, owner)
  for index, holder in ipairs(held) do
    if holder.owner == owner then return holder, index end
  end
end

local function records(held)
  local all = {}
  for index, holder in ipairs(held) do all[index] = holder.record end
  return all
end

-- When a permit may come free without anyone saying so.
local function next_expiry(held)
  local soonest = tonumber(redis.call('ZRANGE', patience, 0, 0, 'WITHSCORES')[2]) or math.huge
  for _, holder in ipairs(held) do
    soonest = math.min(soonest, holder.owner and holder.expires + 1 or now() + FOREIGN_RECHECK)
  end
  return soonest
end

-- A place in the line is "<channel><owner>". It is kept for the waiter's lease, up to a limit.
local function place_ttl(lease) return math.min(lease, LONGEST_PATIENCE) end

local function stand_in_line(place, arrival, ttl)
  local wait_ttl = place_ttl(ttl)
  redis.call('ZADD', line, 'NX', arrival or now_micros(), place)
  redis.call('ZADD', patience, now() + wait_ttl, place)
  outlive(line, wait_ttl)
  outlive(patience, wait_ttl)
end

local function leave_line(place)
  redis.call('ZREM', line, place)
  redis.call('ZREM', patience, place)
end

local function drop_dead_waiters()
  local dead = redis.call('ZRANGEBYSCORE', patience, '-inf', now())
  for _, place in ipairs(dead) do leave_line(place) end
  return #dead > 0
end

local function wake(free_permits)
  if free_permits < 1 then return end
  for _, place in ipairs(redis.call('ZRANGE', line, 0, free_permits - 1)) do
    -- pcall: an ACL may forbid the channel, and its waiters then ask again by themselves.
    redis.pcall('PUBLISH', place:sub(1, -OWNER_LENGTH - 1), place:sub(-OWNER_LENGTH))
  end
end

-- The one admission rule: enter if a permit is left once everybody ahead has had theirs.
-- Returns the token, or nil, a status and a number: for 'held' the milliseconds after which
-- to ask again, and for 'limit' the limit of the present holders.
local function acquire(held, held_limit, owner, ttl, limit, about, channel, arrival)
  local mine = find_holder(held, owner)
  if mine then
    rewrite_holder({ owner = owner, expires = now() + ttl }, mine.record, limit)
    return tonumber(mine.token)
  end
  if #held > 0 and held_limit ~= limit then return nil, 'limit', held_limit end

  if drop_dead_waiters() then wake(limit - #held) end
  local place = channel .. owner
  -- A quorum's waiter may belong ahead of others.
  if arrival then redis.call('ZADD', line, 'NX', arrival, place) end
  local rank = redis.call('ZRANK', line, place)
  local ahead = rank or redis.call('ZCARD', line)
  if #held + ahead < limit then
    if rank then leave_line(place) end
    local token, record = new_record(owner, about)
    write_holder(owner, record, ttl, limit)
    return token
  end

  if channel ~= '' then stand_in_line(place, arrival, ttl) end
  -- Asking again also shows that the waiter is alive.
  local heartbeat = place_ttl(ttl) / 3
  return nil, 'held', math.min(next_expiry(ahead < limit and held or {}) - now(), heartbeat)
end

-- Gives up the owner's permit or its place in line, and wakes whoever may now enter.
-- Returns whether the permit was still good, and the holders that remain.
local function release(owner, limit, channel)
  local held, held_limit = holders()
  local mine, index = find_holder(held, owner)
  local was_first = false
  if mine then
    table.remove(held, index)
    if #held == 0 then redis.call('DEL', lock) else redis.call('HDEL', lock, owner) end
  else
    was_first = redis.call('ZRANK', line, channel .. owner) == 0
    leave_line(channel .. owner)
  end
  drop_dead_waiters()
  -- The first in line watches for a permit that comes free unannounced, so its heir is told.
  wake(math.max((#held > 0 and held_limit or limit) - #held, was_first and 1 or 0))
  return mine ~= nil and not mine.stopped, held
end
