-- An entry, and how long it has left.
--
-- KEYS[1]  the entry
-- Returns {entry, milliseconds}, or nil. A key of another type counts as missing.

local entry = redis.pcall('GET', KEYS[1])
if type(entry) == 'string' then return { entry, redis.call('PTTL', KEYS[1]) } end
