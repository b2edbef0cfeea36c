-- A task's run ends: release.lua, with the period, the message's record and the hand-off.
--
-- ARGV  1-3 as in release.lua   4 job   5 message
--       6 the message's new state: 'ending', 'done' or ''   7 for how many ms
--       8 the period's new record, or ''   9 for how many ms
--       10 the outcome for joiners; '' for none; '?' to be asked if there are any
--       11 present if this request was sent before
-- Returns release.lua's number, or {that number, offers, whether the result is awaited}, or 'joiners'.

local key, owner, job, message = KEYS[1], ARGV[1], ARGV[4], ARGV[5]

local function close_period()
  if ARGV[8] ~= '' then redis.call('SET', key .. ':period:' .. job, ARGV[8], 'PX', ARGV[9]) end
end

-- A mutex that nobody waits for, and a message without a record, need none of what follows.
if ARGV[2] == '1' and ARGV[6] == '' and redis.call('EXISTS', key .. ':line', key .. ':tickets', key .. ':shared') == 0 then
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

local outcome = ARGV[10]
-- Only the holder is asked: a request that is sent again may meet calls that joined too late.
if outcome == '?' and redis.call('EXISTS', joiners_key(job)) == 1 and find_holder(holders(), owner) then
  return 'joiners'
end

local freed, held = release(owner, tonumber(ARGV[2]), ARGV[3])
local was_held = freed or ARGV[11]
if was_held then close_period() end

if freed and outcome ~= '' and outcome ~= '?' then
  local joiners = redis.call('SMEMBERS', joiners_key(job))
  for _, joiner in ipairs(joiners) do resolve(load_ticket(joiner), owner) end
  if #joiners > 0 then redis.call('HSET', outcomes, owner, outcome, owner .. ':readers', #joiners) end
end

if ARGV[6] == 'done' then
  finish_message(message, ARGV[7])
elseif ARGV[6] == 'ending' then
  note_message(message, 'ending', now() + ARGV[7], 'by', owner)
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
