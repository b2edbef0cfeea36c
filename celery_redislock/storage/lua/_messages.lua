-- Deliveries of one message: which of them runs, and who waits for its result.

local shared, due_index = lock .. ':shared', KEYS[2] .. 'due'
local DAY = 86400000

local function message_key(message) return lock .. ':message:' .. message end
local function storing_key(message) return lock .. ':storing:' .. message end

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
