-- What Redis knows about task calls besides the lease: messages, claims and parked calls.
--
-- A "job" is what duplicates have in common. A "message" names one publish, and all its copies.
-- A parked call is a ticket (JSON) and a body. It is offered, which means published, at least
-- once, and its ticket is consumed once.

local parked, leaving = lock .. ':parked', lock .. ':leaving'
local tickets, bodies, outcomes = lock .. ':tickets', lock .. ':bodies', lock .. ':outcomes'
local shared, due_index = lock .. ':shared', KEYS[2] .. 'due'
local DAY = 86400000
local MOST_OFFERS, MOST_OFFER_BYTES, MOST_DOUBLINGS = 100, 8 * 1024 * 1024, 6

local function message_key(message) return lock .. ':message:' .. message end
local function storing_key(message) return lock .. ':storing:' .. message end
local function claim_key(job) return lock .. ':queued:' .. job end
local function joiners_key(job) return lock .. ':joiners:' .. job end

local function about(holder)
  if not holder.owner then return {} end
  return cjson.decode(string.match(holder.rest, '{.*'))
end

local function running(held, message)
  for _, holder in ipairs(held) do
    if holder.owner and about(holder).message == message then return holder end
  end
end

local function note_message(message, ...)
  redis.call('HSET', message_key(message), ...)
  outlive(message_key(message), DAY)
end

-- A copy that we published ourselves may be far back in a long queue.
local function finish_message(message, ttl)
  local key = message_key(message)
  redis.call('HSET', key, 'done', 1)
  redis.call('HDEL', key, 'ending', 'by', 'body')
  redis.call('PEXPIRE', key, redis.call('HEXISTS', key, 'copied') == 1 and math.max(ttl, DAY) or ttl)
end

-- 'finished', or 'copy' while another delivery of the message runs or stores its result.
local function copy_status(held, message, owner)
  local record = redis.call('HMGET', message_key(message), 'done', 'ending', 'by')
  if record[1] then return 'finished' end
  local ending = record[2] and tonumber(record[2]) > now() and record[3] ~= owner
  if ending or running(held, message) then return 'copy' end
end

-- Others wait for this run's result, so the sweep must notice if its worker dies.
local function watch_shared(holder)
  local info = about(holder)
  if not info.returns and redis.call('HSETNX', shared, info.message, holder.record) == 1 then
    redis.call('ZADD', due_index, 'LT', holder.expires, lock)
  end
end

local function load_ticket(message)
  local json = message and redis.call('HGET', tickets, message)
  return json and cjson.decode(json)
end

local function save_ticket(ticket)
  redis.call('HSET', tickets, ticket.message, cjson.encode(ticket))
end

local function leave_parked(ticket)
  redis.call('ZREM', parked, ticket.message)
  redis.call('SREM', joiners_key(ticket.job), ticket.message)
  if redis.call('HGET', lock .. ':latest', ticket.job) == ticket.message then
    redis.call('HDEL', lock .. ':latest', ticket.job)
  end
end

-- The call will not run. It is still offered, so that a worker gives it its final state.
local function resolve(ticket, outcome)
  leave_parked(ticket)
  ticket.outcome, ticket.not_before = outcome, nil
  save_ticket(ticket)
  redis.call('ZADD', leaving, now(), ticket.message)
end

-- The offered message came back without having run, so nothing is on its way any more.
local function take_back(ticket)
  ticket.offered, ticket.repeats = nil, nil
  save_ticket(ticket)
end

-- Ends the message's claim and ticket. Returns whether others share its result.
local function consume(job, message)
  local claim = redis.call('HMGET', claim_key(job), 'message', 'shared')
  local is_shared = claim[1] == message and claim[2]
  if claim[1] == message then redis.call('DEL', claim_key(job)) end

  local ticket = load_ticket(message)
  if ticket then
    -- Kept with the message, so that a second delivery also gets the newest arguments.
    if ticket.stale then note_message(message, 'body', redis.call('HGET', bodies, message)) end
    leave_parked(ticket)
    redis.call('ZREM', leaving, message)
    redis.call('HDEL', tickets, message)
    redis.call('HDEL', bodies, message)
    local outcome = ticket.outcome
    if outcome and redis.call('HINCRBY', outcomes, outcome .. ':readers', -1) < 1 then
      redis.call('HDEL', outcomes, outcome, outcome .. ':readers')
    end
  end
  return is_shared or (ticket and ticket.shared)
end

-- Picks the parked calls to publish now, and books the lock's next sweep. An offer that does not
-- start is repeated after a lease. The sweep doubles that pause each time, so that a long
-- backlog is not flooded with copies; a `prompt` caller does not.
-- Returns a list of {ticket, milliseconds until it may start, body}.
local function dispatch(held, prompt, body_at_hand)
  local offers, bytes, next_sweep = {}, 0, math.huge

  local function offer(ticket)
    local doublings = prompt and 0 or math.min(ticket.repeats or 0, MOST_DOUBLINGS)
    local due = ticket.offered and ticket.offered + ticket.lease * 2 ^ doublings or now()
    if due <= now() and #offers < MOST_OFFERS and bytes < MOST_OFFER_BYTES then
      if ticket.offered then
        ticket.repeats = (ticket.repeats or 0) + 1
        note_message(ticket.message, 'copied', 1)
      end
      ticket.offered = math.max(now(), ticket.not_before or 0)
      save_ticket(ticket)
      local body = ticket.message == body_at_hand and '' or redis.call('HGET', bodies, ticket.message)
      offers[#offers + 1] = { cjson.encode(ticket), ticket.offered - now(), body }
      bytes, due = bytes + #body, ticket.offered + ticket.lease
    end
    next_sweep = math.min(next_sweep, due)
    return due
  end

  local first = load_ticket(redis.call('ZRANGE', parked, 0, 0)[1])
  if first then
    drop_dead_waiters()
    local free = first.limit - #held - redis.call('ZCARD', line)
    if free > 0 then
      for _, message in ipairs(redis.call('ZRANGE', parked, 0, free - 1)) do
        offer(message == first.message and first or load_ticket(message))
      end
    end
  end

  for _, message in ipairs(redis.call('ZRANGEBYSCORE', leaving, '-inf', now(), 'LIMIT', 0, MOST_OFFERS)) do
    local ticket = load_ticket(message)
    -- A call that is past its max_wait ends, unless its turn has come.
    if not ticket.outcome and not ticket.offered then
      resolve(ticket, 'overdue')
      next_sweep = now()
    end
    redis.call('ZADD', leaving, ticket.outcome and offer(ticket) or now() + 1000, message)
  end
  next_sweep = math.min(next_sweep,
    tonumber(redis.call('ZRANGE', leaving, 0, 0, 'WITHSCORES')[2]) or math.huge)

  local watched = redis.call('HKEYS', shared)
  if first or #watched > 0 then next_sweep = math.min(next_sweep, next_expiry(held)) end
  for _, message in ipairs(watched) do
    if not running(held, message) then
      next_sweep = math.min(next_sweep, now() + math.max(redis.call('PTTL', storing_key(message)), 0))
    end
  end
  if next_sweep < math.huge then
    redis.call('ZADD', due_index, next_sweep, lock)
  else
    redis.call('ZREM', due_index, lock)
  end
  return offers
end
