-- Time and fencing tokens, both from Redis's own clock.

local TOKEN_TTL = '604800000'
local time, micros

local function now_micros()
  if not micros then
    time = redis.call('TIME')
    micros = time[1] * 1000000 + time[2]
  end
  return micros
end

local function now()
  return math.floor(now_micros() / 1000)
end

-- Joined from TIME's own text, which is quicker than formatting a number.
local function micros_text()
  now_micros()
  return time[1] .. ('00000' .. time[2]):sub(-6)
end

-- The clock makes tokens rise after an empty restart; the shard's last token makes them rise
-- when the clock steps back. It is kept for a week.
local function new_record(owner, about)
  local token, key = now_micros(), KEYS[2] .. 'token'
  local text = micros_text()
  local since = text:sub(1, -4)
  local last = tonumber(redis.call('SET', key, text, 'PX', TOKEN_TTL, 'GET'))
  if last and last >= token then
    token = last + 1
    text = string.format('%d', token)
    redis.call('SET', key, text, 'KEEPTTL')
  end
  return token, owner .. ' ' .. text .. ' ' .. since .. ' ' .. about
end
