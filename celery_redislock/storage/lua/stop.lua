-- An operator ends the present holders' leases. Their next renewal fails, and their permits
-- stay taken until they release them or run out.
--
-- ARGV  1 'force' to free the permits at once   2... the owners to stop
-- Returns the records of those that were found.

--#include _clock
--#include _lease

local held, limit = holders()
local chosen, stopped = {}, {}
for i = 2, #ARGV do chosen[ARGV[i]] = true end

for _, holder in ipairs(held) do
  if chosen[holder.owner or ''] then
    stopped[#stopped + 1] = holder.record
    if ARGV[1] ~= 'force' then
      if holder.owner then
        rewrite_holder(holder, holder.owner .. '!' .. holder.token .. ' ' .. holder.rest, limit)
      end
    else
      if not holder.owner then redis.call('DEL', lock) end
      release(holder.owner or '', limit, '')
      redis.call('ZADD', KEYS[2] .. 'due', 'XX', now(), lock)
    end
  end
end
return stopped
