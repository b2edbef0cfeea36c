-- A worker looks after a lock whose holder died, was not a task, or did not hand on.
--
-- Returns {offers, the records of dead runs whose result others wait for}.

--#include _clock
--#include _lease
--#include _calls

local held, orphans = holders(), {}
local watched = redis.call('HGETALL', shared)
for i = 1, #watched, 2 do
  local lives = running(held, watched[i]) or redis.call('EXISTS', storing_key(watched[i])) == 1
  if not lives then orphans[#orphans + 1] = watched[i + 1] end
end
return { dispatch(held), orphans }
