-- A task call asks to start: acquire.lua, for a message that may be a copy or a parked call.
--
-- ARGV  1-5 as in acquire.lua   6 job   7 message
--       8 flags: p read the period; o go behind parked calls; d debounce first;
--                n never delivered before; w others may wait for its result;
--                l it gives way to a newer call that has started; r it can be delivered again
--       9 acquire.lua's optional rank in line
-- Returns the token, or {status, number, holders, now, period, copied, body, outcome, offers}.
--   granted   number is the token
--   held      number is when to ask again
--   limit     number is the holders' limit
--   finished  another delivery of this message has finished
--   copy      another delivery of this message is running
--   parked    it is not this parked call's turn; it will be offered again
--   resolved  this parked call does not run: see outcome

--#include _clock

local key, owner, job, message, flags = KEYS[1], ARGV[1], ARGV[6], ARGV[7], ARGV[8]
local has_period = flags:find('p')
local period = has_period and redis.call('GET', key .. ':period:' .. job) or false

-- An untouched mutex, and a message that nobody shares, need none of what follows.
if ARGV[3] == '1' and redis.call('EXISTS', key, key .. ':line', key .. ':tickets', key .. ':message:' .. message) == 0 then
  local queued = key .. ':queued:' .. job
  local claim = redis.call('HMGET', queued, 'id', 'shared')
  if not claim[2] and not flags:find('[wl]') then
    local token, record = new_record(owner, ARGV[4])
    redis.call('SET', key, record, 'PX', ARGV[2])
    if claim[1] == message then redis.call('DEL', queued) end
    if not has_period then return token end
    return { 'granted', token, {}, now(), period }
  end
end

--#include _lease
--#include _calls

local ttl, limit = tonumber(ARGV[2]), tonumber(ARGV[3])
local held, held_limit = holders()
local ticket = load_ticket(message)

-- Under "latest": when the newest call that has started was made, and its message.
local LOST_REPLY_TTL = 30000
local newest_key = lock .. ':newest:' .. job
local sent = flags:find('l') and (ticket and ticket.sent or cjson.decode(ARGV[4]).sent)
local newest = sent and redis.call('HMGET', newest_key, 'sent', 'message')

local function reply(status, number, outcome, offers)
  local record = redis.call('HMGET', message_key(message), 'copied', 'body')
  return { status, number or 0, records(held), now(), period, record[1], record[2], outcome or false, offers or {} }
end

local function back_to_parked()
  take_back(ticket)
  return reply('parked', 0, false, dispatch(held))
end

if not find_holder(held, owner) then
  local status = copy_status(held, message, owner)
  if status == 'finished' and flags:find('n') then
    redis.call('DEL', message_key(message))
  elseif status == 'finished' then
    consume(job, message)
    return reply(status, 0, false, dispatch(held))
  elseif status then
    return reply(status)
  end

  if ticket and ticket.outcome then
    return reply('resolved', 0, redis.call('HGET', outcomes, ticket.outcome) or ticket.outcome)
  elseif sent and newest[2] ~= message and sent < tonumber(newest[1] or 0) then
    return reply('resolved', 0, 'superseded')
  elseif ticket then
    local early = (ticket.not_before or 0) > now()
    if early or #held + redis.call('ZRANK', parked, message) >= limit then return back_to_parked() end
  elseif flags:find('o') then
    local ahead = redis.call('ZCARD', parked)
    if flags:find('d') or (ahead > 0 and #held + ahead >= limit) then return reply('held') end
  end
end

local token, status, number = acquire(held, held_limit,
  owner, ttl, limit, ARGV[4], ARGV[5], ARGV[9])
if not token then
  if ticket and status == 'held' then return back_to_parked() end
  return reply(status, number)
end

if sent and newest[2] ~= message then
  -- A publisher that could not ask Redis used its own clock, which may be ahead.
  redis.call('HSET', newest_key, 'sent', math.min(sent, now_micros() / 1000), 'message', message)
  -- Unless this message can return, or stamp.lua asked for longer, only a lost reply needs it.
  outlive(newest_key, flags:find('r') and DAY or LOST_REPLY_TTL)
end

local is_shared = consume(job, message) or flags:find('w')
if is_shared or ticket then
  local mine = find_holder(holders(), owner)
  if is_shared then watch_shared(mine) end
  if ticket then redis.call('ZADD', due_index, 'XX', 'LT', mine.expires, lock) end
end
return reply('granted', token)
