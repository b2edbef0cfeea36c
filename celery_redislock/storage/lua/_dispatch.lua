local MOST_OFFERS, MOST_OFFER_BYTES, MOST_DOUBLINGS = 100, 8 * 1024 * 1024, 6

-- Picks the parked calls to publish now, and books the lock's next sweep. An offer that does not
-- start is repeated after a lease. The sweep doubles that pause each time, so that a long
-- backlog is not flooded with copies; a `prompt` caller does not.
-- Returns a list of {ticket, milliseconds until it may start, body}.
local function dispatch(held, prompt, body_at_hand)
  local offers, bytes, next_sweep = {}, 0, math.huge
  if redis.call('EXISTS', tickets, shared) == 0 then
    redis.call('ZREM', due_index, lock)
    return offers
  end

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
