-- Store or remove an entry, which voids the loads in progress, and tell the local tiers.
--
-- KEYS[1]  the entry
-- KEYS[2]  if given, the loader's lock
-- ARGV  1 the entry, or '' if the load has uploaded it
--       2 its fresh time in ms   3 its stale time in ms; both 0 to remove it
--       4 the load's ticket, or '' for a put or an evict   5 the owner that must hold KEYS[2]
--       6 the local tiers' channel   7 '1' to tell them even if there was no entry

local key, stale, ticket = KEYS[1], tonumber(ARGV[3]), ARGV[4]
local lifetime, upload = string.format('%d', ARGV[2] + stale), key .. ':upload:' .. ticket
if ticket ~= '' and redis.call('GET', key .. ':load') ~= ticket then
  return redis.call('DEL', upload)
end
if KEYS[2] and redis.pcall('GETRANGE', KEYS[2], 0, #ARGV[5]) ~= ARGV[5] .. ' ' then
  return redis.call('DEL', key .. ':load', upload)
end

-- Removing comes first: a Redis that is full then still accepts the write.
local existed = redis.call('DEL', key) == 1
redis.call('DEL', key .. ':load', key .. ':state')
if ARGV[1] ~= '' then
  if lifetime ~= '0' then redis.call('SET', key, ARGV[1], 'PX', lifetime) end
elseif lifetime ~= '0' and redis.call('PEXPIRE', upload, lifetime) == 1 then
  redis.call('RENAME', upload, key)
end
if stale > 0 then redis.call('SET', key .. ':state', 'fresh', 'PX', ARGV[2]) end
-- pcall: an ACL may forbid the channel, and then no local tier is in use.
if existed or ARGV[7] == '1' then redis.pcall('PUBLISH', ARGV[6], key) end
