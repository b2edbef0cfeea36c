-- A bid that won only a minority gives the lock back, and a waiter returns to its place in line.
--
-- ARGV  1-7 as in acquire.lua   8 sequence number

--#include _clock
--#include _lease
--#include _sequence

local owner, channel, wait_ttl = ARGV[1], ARGV[5], tonumber(ARGV[6])
local mine = find_holder(holders(), owner)
if not mine or is_newer(mine.record, ARGV[8]) then return 0 end

redis.call('DEL', lock)
local place = channel .. owner
if channel ~= '' then
  redis.call('ZADD', line, ARGV[7], place)
  redis.call('ZADD', patience, now() + wait_ttl, place)
  outlive(line, wait_ttl)
  outlive(patience, wait_ttl)
end
-- Waking itself would make it spin for as long as another holds the majority.
if redis.call('ZRANGE', line, 0, 0)[1] ~= place then wake(1) end
return 1
