-- Take a permit, or a place in line.
--
-- ARGV  1 owner   2 lease in ms   3 limit   4 JSON about the holder
--       5 channel to be woken on, or '' to stay out of the line
--       6 optional, with a channel: its rank in line, in place of the time of arrival
-- Returns the token, or {status, number, holders}.

--#include _clock

-- An untouched mutex needs none of what follows.
if ARGV[3] == '1' and redis.call('EXISTS', KEYS[1], KEYS[1] .. ':line') == 0 then
  local token, record = new_record(ARGV[1], ARGV[4])
  redis.call('SET', KEYS[1], record, 'PX', ARGV[2])
  return token
end

--#include _lease

local held, held_limit = holders()
local token, status, number = acquire(held, held_limit,
  ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3]), ARGV[4], ARGV[5], ARGV[6])
return token or { status, number, records(held) }
