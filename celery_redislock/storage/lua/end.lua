-- A task's run ends: release.lua, with the period, the message's record and the hand-off.
--
-- ARGV  1-3 as in release.lua   4 job   5 message
--       6 the outcome for joiners; '' for none; '?' to be asked if there are any
--       7-10 optional: the message's new state ('ending', 'done' or '') and for how many ms;
--            the period's new record (or '') and for how many ms
--       last, if this request was sent before: 'again'
-- Returns release.lua's number, or {that number, offers, whether the result is awaited}, or 'joiners'.

local is_resent = ARGV[#ARGV] == 'again' and table.remove(ARGV)
local key, owner, job, message, outcome = KEYS[1], ARGV[1], ARGV[4], ARGV[5], ARGV[6]
local state, state_ttl, period, period_ttl = ARGV[7] or '', ARGV[8], ARGV[9] or '', ARGV[10]

local function close_period()
  if period ~= '' then redis.call('SET', key .. ':period:' .. job, period, 'PX', period_ttl) end
end

-- A mutex that nobody waits for, and a message without a record, need none of what follows.
if ARGV[2] == '1' and state == '' and redis.call('EXISTS', key .. ':line', key .. ':tickets', key .. ':shared') == 0 then
  local record = redis.pcall('GET', key)
  if type(record) == 'string' and record:sub(1, 33) == owner .. ' ' then
    redis.call('DEL', key)
    close_period()
    return 1
  end
end

--#include _clock
--#include _lease
--#include _calls

-- Only the holder is asked: a request that is sent again may meet calls that joined too late.
if outcome == '?' and redis.call('EXISTS', joiners_key(job)) == 1 and find_holder(holders(), owner) then
  return 'joiners'
end

local freed, held = release(owner, tonumber(ARGV[2]), ARGV[3])
local was_held = freed or is_resent
if was_held then close_period() end

if freed and outcome ~= '' and outcome ~= '?' then
  local joiners = redis.call('SMEMBERS', joiners_key(job))
  for _, joiner in ipairs(joiners) do resolve(load_ticket(joiner), owner) end
  if #joiners > 0 then redis.call('HSET', outcomes, owner, outcome, owner .. ':readers', #joiners) end
end

if state == 'done' then
  finish_message(message, state_ttl)
elseif state == 'ending' then
  note_message(message, 'ending', now() + state_ttl, 'by', owner)
end

-- Those who share the result wait until it is stored, and the worker may die before that.
local STORING = 30000
local awaited = outcome ~= '' and redis.call('HEXISTS', shared, message) == 1
if awaited then
  redis.call('SET', storing_key(message), '', 'PX', STORING)
else
  redis.call('HDEL', shared, message)
end
return { was_held and 1 or 0, dispatch(held), awaited and 1 or 0 }
