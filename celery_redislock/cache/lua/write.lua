-- Store or remove an entry, which voids the loads in progress, and tell the local tiers.
--
-- KEYS[1]  the entry
-- ARGV  1 the load's ticket, or '' for a put or an evict   2 the local tiers' channel
--       3 the entry   4 its lifetime in ms, or 0 to remove it
-- Returns 0 if the ticket is void, else 1.

local key, ticket = KEYS[1], ARGV[1]
if ticket ~= '' and redis.call('GET', key .. ':load') ~= ticket then return 0 end

-- A load that fills a gap changes nothing that a local tier could hold.
local is_change = ticket == '' or redis.call('EXISTS', key) == 1
-- Removing comes first: a Redis that is full then still accepts the write.
redis.call('DEL', key, key .. ':load', key .. ':refresh')
if ARGV[4] ~= '0' then redis.call('SET', key, ARGV[3], 'PX', ARGV[4]) end
-- pcall: an ACL may forbid the channel, and then no local tier is in use.
if is_change then redis.pcall('PUBLISH', ARGV[2], key) end
return 1
