-- Calls that have not started: claimed at publish, or parked.

local parked, leaving, latest = lock .. ':parked', lock .. ':leaving', lock .. ':latest'
local tickets, bodies, outcomes = lock .. ':tickets', lock .. ':bodies', lock .. ':outcomes'

local function claim_key(job) return lock .. ':queued:' .. job end
local function joiners_key(job) return lock .. ':joiners:' .. job end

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
  if redis.call('HGET', latest, ticket.job) == ticket.message then
    redis.call('HDEL', latest, ticket.job)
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
  local claim = redis.call('HMGET', claim_key(job), 'id', 'shared')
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
