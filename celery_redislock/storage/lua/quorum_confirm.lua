-- The winner of a quorum's majority gives a server its token.
--
-- ARGV  1 owner   2 lease in ms   3 token   4 JSON about the holder, ending in "sequence"
--       5 that sequence number   6 'take' to take the lock here too if it is free
-- Returns 1 if this server had granted the lock to the owner, else 0.

--#include _clock
--#include _sequence

local lock, floor_key, owner = KEYS[1], KEYS[2] .. 'token', ARGV[1]
local STEP = 10000

-- A floor just ahead of the clocks makes the servers agree on the next tokens by themselves,
-- which spares a busy quorum this request.
local ahead = now_micros() - now_micros() % STEP + STEP
local floor = math.max(tonumber(redis.call('GET', floor_key)) or 0, tonumber(ARGV[3]), ahead)
redis.call('SET', floor_key, string.format('%d', floor), 'PX', TOKEN_TTL)

local function confirmed(since)
  return string.format('%s %s %d %s', owner, ARGV[3], since, ARGV[4])
end

local record = redis.pcall('GET', lock)
if not record and ARGV[6] == 'take' then
  redis.call('SET', lock, confirmed(now()), 'PX', ARGV[2])
elseif type(record) == 'string' and record:sub(1, #owner + 1) == owner .. ' ' then
  if not is_newer(record, ARGV[5]) then
    redis.call('SET', lock, confirmed(tonumber(record:match('^%x+ %d+ (%d+)'))), 'KEEPTTL')
  end
  return 1
end
return 0
