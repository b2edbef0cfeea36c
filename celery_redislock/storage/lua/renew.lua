-- Extend a lease, if it is still the owner's. This touches KEYS[1] alone, so that it keeps
-- working while a cluster moves the slot.
--
-- ARGV  1 owner   2 lease in ms   3 limit
-- Returns 1 if extended, 0 if the lease is gone, -1 if an operator has stopped the holder.

local lock, owner, ttl = KEYS[1], ARGV[1], tonumber(ARGV[2])

local function verdict(record)
  if type(record) ~= 'string' or record:sub(1, #owner) ~= owner then return 0 end
  return record:sub(#owner + 1, #owner + 1) == ' ' and 1 or -1
end

if ARGV[3] == '1' then
  local result = verdict(redis.pcall('GET', lock))
  if result == 1 then redis.call('PEXPIRE', lock, ttl) end
  return result
end

--#include _clock

local entry = redis.pcall('HGET', lock, owner)
if type(entry) ~= 'string' then return 0 end
local expires, record = string.match(entry, '^(%d+) (.*)$')
local result = tonumber(expires) > now() and verdict(record) or 0
if result == 1 then
  -- PEXPIRE first: a server that is out of memory lets a script go on once it has written.
  redis.call('PEXPIRE', lock, math.max(redis.call('PTTL', lock), ttl))
  redis.call('HSET', lock, owner, string.format('%d %s', now() + ttl, record))
end
return result
