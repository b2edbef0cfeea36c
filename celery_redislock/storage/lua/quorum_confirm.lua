-- The holder of a quorum's majority gives every server its token, and takes those that are free.
--
-- ARGV  1 owner   2 lease in ms   3 token   4 JSON about the holder
-- Returns 1 if this server had granted the lock to the owner, else 0.

--#include _clock

local lock, floor_key, owner = KEYS[1], KEYS[2] .. 'token', ARGV[1]
local STEP = 10000

-- A floor just ahead of the clocks makes the servers agree on the next tokens by themselves,
-- which spares a busy quorum this request.
local ahead = now_micros() - now_micros() % STEP + STEP
local floor = math.max(tonumber(redis.call('GET', floor_key)) or 0, tonumber(ARGV[3]), ahead)
redis.call('SET', floor_key, string.format('%d', floor), 'PX', '604800000')

local record = redis.pcall('GET', lock)
if not record then
  redis.call('SET', lock, string.format('%s %s %d %s', owner, ARGV[3], now(), ARGV[4]), 'PX', ARGV[2])
elseif type(record) == 'string' and record:sub(1, #owner + 1) == owner .. ' ' then
  redis.call('SET', lock, owner .. ' ' .. ARGV[3] .. record:match('^%x+ %d+( .*)$'), 'KEEPTTL')
  return 1
end
return 0
