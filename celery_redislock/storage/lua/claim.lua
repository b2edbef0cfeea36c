-- A call is about to be published: is its duplicate already queued or running?
--
-- ARGV  1 job   2 message   3 task id   4 lease in ms
--       With '' for the message it only asks after that task id: nothing means not queued.
-- Returns nothing if the call is new, and is now the queued one. Else the duplicate's task id;
-- or {task id, message} if that duplicate has not started for a lease and may be lost, in which
-- case the caller publishes it again.

--#include _clock

local CLAIM_TTL = '86400000'
local key = KEYS[1] .. ':queued:' .. ARGV[1]
local claim = redis.call('HMGET', key, 'id', 'message', 'published', 'shared')
local fresh = claim[1] and now() - claim[3] < tonumber(ARGV[4])

if claim[2] == ARGV[2] or (ARGV[2] == '' and claim[1] ~= ARGV[3]) then return false end
if fresh then
  if not claim[4] then redis.call('HSET', key, 'shared', 1) end
  return claim[1]
end

local function claim_as_new()
  local time = string.format('%d', now())
  redis.call('HSET', key, 'id', ARGV[3], 'message', ARGV[2], 'published', time, 'since', time)
  redis.call('PEXPIRE', key, CLAIM_TTL)
  return false
end

-- A call for a free lock needs none of what follows.
if not claim[1] and redis.call('EXISTS', KEYS[1]) == 0 then return claim_as_new() end

--#include _lease
--#include _calls

if claim[1] then
  -- A parked duplicate is not lost: the sweep looks after it.
  local is_parked = redis.call('HEXISTS', tickets, claim[2]) == 1
  redis.call('HSET', key, 'published', now(), 'shared', 1)
  redis.call('PEXPIRE', key, CLAIM_TTL)
  if is_parked then return claim[1] end
  note_message(claim[2], 'copied', 1)
  return { claim[1], claim[2] }
end

local holder = holders()[1]
if holder and not holder.stopped then
  local info = about(holder)
  if info.shareable and info.job == ARGV[1] then
    watch_shared(holder)
    return info.id
  end
end

return claim_as_new()
