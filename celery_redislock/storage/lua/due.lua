-- The locks of one shard that need a sweep now.
--
-- KEYS[1]  the shard's index   ARGV  1 how many at most

--#include _clock

return redis.call('ZRANGEBYSCORE', KEYS[1], '-inf', now(), 'LIMIT', 0, ARGV[1])
