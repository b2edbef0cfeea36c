-- Park a call. If its turn has already come, it is among the offers.
--
-- ARGV  1 ticket as JSON: message, job, id, task, app, limit, lease, and
--           kind       'queue', 'latest' or 'join'
--           front      it is the holder's own retry, and keeps the head of the line
--           delay      ms before it may start   max_wait  ms before it gives up
--           debounce   ms   sent  when it was published   shareable  its id may be shared
--       2 body   3 the most calls that one lock may have parked
-- Returns {status, the task id that stands for the call, holders, offers}.
--   parked, merged (into the pending follow-up), superseded (by a newer call), full,
--   finished and copy (as in start.lua)

--#include _clock
--#include _lease
--#include _calls

local ticket, body = cjson.decode(ARGV[1]), ARGV[2]
local message = ticket.message
local held = holders()
local MOST_DEBOUNCES = 10

local function reply(status, id)
  return { status, id or ticket.id, records(held), dispatch(held, true, message) }
end

local function debounce(pending)
  if ticket.debounce then
    pending.not_before = math.min(now() + ticket.debounce, pending.since + MOST_DEBOUNCES * ticket.debounce)
  end
end

-- Sent twice, or a copy of a message that is parked, running or finished.
if redis.call('HEXISTS', tickets, message) == 1 then return reply('parked') end
local seen = copy_status(held, message)
if seen then return reply(seen) end

ticket.since, ticket.sent = now(), ticket.sent or now_micros() / 1000
local place

if ticket.kind == 'latest' then
  local pending = load_ticket(redis.call('HGET', latest, ticket.job))
  if pending and pending.sent > ticket.sent and not ticket.shareable then return reply('superseded', pending.id) end
  for _, holder in ipairs(ticket.shareable and {} or held) do
    local info = about(holder)
    if info.job == ticket.job and (info.sent or 0) > ticket.sent then return reply('superseded', info.id) end
  end

  if pending and pending.shareable and ticket.shareable then
    pending.sent, pending.shared = ticket.sent, true
    -- A message with the old arguments may be on its way.
    pending.stale = true
    debounce(pending)
    save_ticket(pending)
    redis.call('HSET', bodies, pending.message, body)
    return reply('merged', pending.id)
  elseif pending then
    place, ticket.since = redis.call('ZSCORE', parked, pending.message), pending.since
    resolve(pending, 'superseded')
  end
end

if not place and not ticket.front and redis.call('ZCARD', parked) >= tonumber(ARGV[3]) then
  return reply('full')
end
if not place then
  local index, step = ticket.front and 0 or -1, ticket.front and -1 or 1
  place = (tonumber(redis.call('ZRANGE', parked, index, index, 'WITHSCORES')[2]) or 0) + step
end

if ticket.delay then ticket.not_before = now() + ticket.delay end
debounce(ticket)
redis.call('HSET', bodies, message, body)
save_ticket(ticket)
redis.call('ZADD', parked, place, message)
if ticket.max_wait then redis.call('ZADD', leaving, now() + ticket.max_wait, message) end
if ticket.kind == 'latest' then redis.call('HSET', latest, ticket.job, message) end
if ticket.kind == 'join' then redis.call('SADD', joiners_key(ticket.job), message) end
return reply('parked')
