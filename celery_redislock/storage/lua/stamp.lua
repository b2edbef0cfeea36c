-- A "latest" call is on its way without a ticket, so newer calls may overtake it. From now on
-- the record of the newest start is kept for a day, for it to be judged by.
--
-- ARGV  1 job
-- Returns the time in microseconds.

--#include _clock

local key = KEYS[1] .. ':newest:' .. ARGV[1]
redis.call('HSETNX', key, 'sent', 0)
redis.call('PEXPIRE', key, 86400000)
return now_micros()
