-- Give up a permit, or a place in line. Parked calls are left to the workers' sweep.
--
-- ARGV  1 owner   2 limit   3 the channel that the owner waited on
--       4 present if this request was sent before
-- Returns 1 if the permit was still the owner's, or the earlier request may have found so; else 0.

local key = KEYS[1]
local has_calls = redis.call('EXISTS', key .. ':line', key .. ':tickets', key .. ':shared') > 0

-- A mutex that nobody waits for needs none of what follows.
if ARGV[2] == '1' and not has_calls then
  local record = redis.pcall('GET', key)
  if type(record) == 'string' and record:sub(1, 33) == ARGV[1] .. ' ' then
    return redis.call('DEL', key)
  end
end

--#include _clock
--#include _lease

local was_held = release(ARGV[1], tonumber(ARGV[2]), ARGV[3])
if has_calls then redis.call('ZADD', KEYS[2] .. 'due', 'XX', now(), lock) end
return (was_held or ARGV[4]) and 1 or 0
