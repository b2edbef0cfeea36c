-- Changes a message's state outside a lease.
--
-- ARGV  1 job   2 message   3 action   4 milliseconds   5 who acts
--   end            it is about to get a final state without running, unless a copy has the say
--   end-copy       the same, for a message that the broker may deliver again
--   done           its result is stored
--   reopen         it went back to the broker
--   withdraw       it will never run
--   withdraw-copy  the same, and it leaves a record, in case its claim is still on its way
--   disown         it will never end, and its holder, which is being killed, is nobody's duplicate
--   unsent         its publish failed
--   decline        this worker cannot publish the offer, and leaves it to another
--   copied         it is published although it may also be parked
--   unwatch        the sweep need not give its shared run a result: it has one, or will store one
-- Returns {status, offers}. The status is 'finished', 'copy', 'ending', 'shared' or 'ok'.

--#include _clock
--#include _lease
--#include _calls

local job, message, action, ttl, actor = ARGV[1], ARGV[2], ARGV[3], ARGV[4], ARGV[5]
local held, limit = holders()
local copied = redis.call('HEXISTS', message_key(message), 'copied') == 1
local actions = {}

local function leave_to_sweep(ticket)
  take_back(ticket)
  redis.call('ZADD', leaving, 'XX', ticket.outcome and now() or redis.call('ZSCORE', leaving, message) or 0, message)
  redis.call('ZADD', due_index, now(), lock)
end

actions['end'] = function(has_copies)
  local status = copy_status(held, message, actor)
  if status then return status end
  consume(job, message)
  if has_copies or copied then
    note_message(message, 'ending', now() + ttl, 'by', actor)
    return 'ending'
  end
end

actions['end-copy'] = function() return actions['end'](true) end

function actions.done() finish_message(message, ttl) end

function actions.reopen() redis.call('HDEL', message_key(message), 'ending', 'by') end

function actions.withdraw()
  local is_shared = consume(job, message)
  if copied then finish_message(message, DAY) end
  return is_shared and 'shared'
end

actions['withdraw-copy'] = function()
  note_message(message, 'withdrawn', 1)
  return actions.withdraw()
end

function actions.disown()
  local holder = running(held, message)
  if holder then
    local info = about(holder)
    info.job, info.shareable = nil, nil
    rewrite_holder(holder, string.match(holder.record, '^[^{]*') .. cjson.encode(info), limit)
  end
  actions.unwatch()
  return actions.withdraw()
end

function actions.unsent()
  local ticket = load_ticket(message)
  if ticket and ticket.shared then
    -- Other callers' updates ride on it.
    note_message(message, 'copied', 1)
    leave_to_sweep(ticket)
  elseif not ticket and copied then
    -- An earlier publish may still arrive, so keep the id, and let the next call try again.
    if redis.call('HGET', claim_key(job), 'id') == message then
      redis.call('HSET', claim_key(job), 'published', 0)
    end
  else
    return actions.withdraw()
  end
end

function actions.decline()
  local ticket = load_ticket(message)
  if ticket then leave_to_sweep(ticket) end
end

function actions.copied() note_message(message, 'copied', 1) end

function actions.unwatch()
  redis.call('HDEL', shared, message)
  redis.call('DEL', storing_key(message))
end

local status = actions[action]() or 'ok'
if action == 'unsent' or action == 'decline' or action == 'copied' then
  -- This caller cannot publish, so it is offered nothing.
  redis.call('ZADD', due_index, 'XX', now(), lock)
  return { status, {} }
end
return { status, dispatch(held) }
