-- A bid that won only a minority gives the lock back, and a waiter returns to its place in line.
--
-- ARGV  1 owner   2 lease in ms   3 channel   4 sequence number   5 with a channel, its rank in line

--#include _clock
--#include _lease
--#include _sequence

local owner, channel = ARGV[1], ARGV[3]
local mine = find_holder(holders(), owner)
if not mine or is_newer(mine.record, ARGV[4]) then return 0 end

redis.call('DEL', lock)
local place = channel .. owner
if channel ~= '' then stand_in_line(place, ARGV[5], tonumber(ARGV[2])) end
-- Waking itself would make it spin for as long as another holds the majority.
if redis.call('ZRANGE', line, 0, 0)[1] ~= place then wake(1) end
return 1
