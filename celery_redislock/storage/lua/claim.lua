-- A plain call is about to be published: is its duplicate already queued or running?
-- Such a call's message is named by its task id.
--
-- ARGV  1 job   2 task id   3 lease in ms
--       4 present if it only asks after that task id: then nothing means not queued
-- Returns nothing if the call is new, and is now the queued one. Else the duplicate's task id;
-- in a list if that duplicate has not started for a lease and may be lost, in which case the
-- caller publishes it again.

--#include _clock

local CLAIM_TTL = '86400000'
local key, only_asks = KEYS[1] .. ':queued:' .. ARGV[1], ARGV[4] ~= nil
local claim = redis.call('HMGET', key, 'id', 'published', 'shared')
local queued = claim[1]

if only_asks and queued ~= ARGV[2] then return false end
-- A request that was sent twice finds its own claim.
if not only_asks and queued == ARGV[2] then return false end
if queued and now() - claim[2] < tonumber(ARGV[3]) then
  if not claim[3] then redis.call('HSET', key, 'shared', 1) end
  return queued
end

local function claim_as_new()
  local since = micros_text():sub(1, -4)
  redis.call('HSET', key, 'id', ARGV[2], 'since', since, 'published', since)
  redis.call('PEXPIRE', key, CLAIM_TTL)
  return false
end

-- A call for a free lock needs none of what follows.
if not queued and redis.call('EXISTS', KEYS[1], KEYS[1] .. ':message:' .. ARGV[2]) == 0 then
  return claim_as_new()
end

--#include _lease
--#include _calls

if queued then
  redis.call('HSET', key, 'published', now(), 'shared', 1)
  redis.call('PEXPIRE', key, CLAIM_TTL)
  -- A parked duplicate is not lost: the sweep looks after it.
  if redis.call('HEXISTS', tickets, queued) == 1 then return queued end
  note_message(queued, 'copied', 1)
  return { queued }
end

local held = holders()
-- This request timed out, and its call has started or ended since.
if redis.call('EXISTS', message_key(ARGV[2])) == 1 or running(held, ARGV[2]) then return false end

local holder = held[1]
if holder and not holder.stopped then
  local info = about(holder)
  if info.shareable and info.job == ARGV[1] then
    watch_shared(holder)
    return info.id
  end
end

return claim_as_new()
