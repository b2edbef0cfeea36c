-- Note that a load begins. Its value is stored only if this note is still there when it ends.
--
-- KEYS[1]  the entry
-- ARGV  1 a random ticket   2 how long it is kept, in ms
--       3 '1' if the loader holds the lock, and so supersedes the loads before it
--       4 '1' to begin nothing, and return '', if there is an entry
-- Returns the ticket to store with. Loaders without a lock share one, and the first to end stores.

if ARGV[4] == '1' and redis.call('EXISTS', KEYS[1]) == 1 then return '' end

local key = KEYS[1] .. ':load'
local ticket = ARGV[3] ~= '1' and redis.call('GET', key) or ARGV[1]
redis.call('SET', key, ticket, 'PX', ARGV[2])
return ticket
