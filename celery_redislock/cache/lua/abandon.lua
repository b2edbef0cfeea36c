-- Remove the note of a load that will store nothing.
--
-- KEYS[1]  the entry
-- ARGV  1 the load's ticket

local key = KEYS[1] .. ':load'
if redis.call('GET', key) == ARGV[1] then redis.call('DEL', key) end
