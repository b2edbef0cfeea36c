-- What there is to know about a lock, and about one job on it.
--
-- ARGV  1 job, or ''   2 how many parked calls to list
-- Returns {now, limit, holders, their expiry times, waiters, parked calls, the first tickets,
--          the job's claim as {task id, since}, its pending follow-up's ticket, its period}.

--#include _clock
--#include _lease

local job, listed = ARGV[1], tonumber(ARGV[2])
local held, limit = holders()
local expiries, first = {}, {}
for index, holder in ipairs(held) do expiries[index] = holder.expires end

-- Most locks in a long list have holders and nothing else.
if job == '' and redis.call('EXISTS', patience, lock .. ':parked') == 0 then
  return { now(), limit or 1, records(held), expiries, 0, 0, first, { false }, false, false }
end

--#include _calls

if listed > 0 then
  for index, message in ipairs(redis.call('ZRANGE', parked, 0, listed - 1)) do
    first[index] = redis.call('HGET', tickets, message)
  end
end
local pending = redis.call('HGET', latest, job)
return {
  now(), limit or 1, records(held), expiries,
  redis.call('ZCOUNT', patience, now(), '+inf'), redis.call('ZCARD', parked), first,
  redis.call('HMGET', claim_key(job), 'id', 'since'),
  pending and redis.call('HGET', tickets, pending),
  redis.call('GET', lock .. ':period:' .. job),
}
