-- A Bloom filter in one string, so that it is lost whole or not at all: a header, the filter's
-- bits, and the bits of the ids that were added since the last rebuild. Every process goes by the
-- header's size, so they agree while a new size is being deployed.
--
-- KEYS[1]  the filter
-- ARGV  1 action   2 size in bytes   3 number of hashes, and then for
--       'has', 'add'  three hash values per id
--       'begin'       4 the rebuild's ticket
--       'finish'      4 the rebuild's ticket   5 the new bits
-- Returns 0 if the id is certainly absent, or the rebuild's ticket is void; else 1.

local key, action, HEADER = KEYS[1], ARGV[1], 64
local size, hashes, state, ticket =
  string.match(redis.call('GETRANGE', key, 0, HEADER - 1), '^1 (%d+) (%d+) (%a+) (%S+)')

local function header()
  local text = table.concat({ '1', size, hashes, state, ticket }, ' ')
  return text .. string.rep(' ', HEADER - #text)
end

local function start_empty()
  size, hashes, state, ticket = ARGV[2], ARGV[3], 'unbuilt', '-'
  redis.call('SET', key, header())
end

local function bit_of(first, i, half)
  local bits = size * 8
  local position = (ARGV[first] + i * ARGV[first + 1] + i * i * ARGV[first + 2]) % bits
  return string.format('%d', HEADER * 8 + half * bits + position)
end

if action == 'has' then
  if state ~= 'built' then return 1 end
  for i = 0, hashes - 1 do
    if redis.call('GETBIT', key, bit_of(4, i, 0)) == 0 then return 0 end
  end
elseif action == 'add' then
  if not state then start_empty() end
  for first = 4, #ARGV, 3 do
    for i = 0, hashes - 1 do
      redis.call('SETBIT', key, bit_of(first, i, 0), 1)
      redis.call('SETBIT', key, bit_of(first, i, 1), 1)
    end
  end
elseif action == 'begin' then
  if size ~= ARGV[2] or hashes ~= ARGV[3] then start_empty() end
  ticket = ARGV[4]
  redis.call('SETRANGE', key, 0, header())
elseif ticket == ARGV[4] then
  -- The rebuild may have read its ids before the latest ones were added.
  local new, added = key .. ':new', key .. ':added'
  redis.call('SET', new, ARGV[5])
  redis.call('SET', added, redis.call('GETRANGE', key, HEADER + size, -1))
  redis.call('BITOP', 'OR', new, new, added)
  state, ticket = 'built', ticket .. '.'
  redis.call('SET', key, header() .. redis.call('GET', new))
  redis.call('DEL', new, added)
elseif ticket ~= ARGV[4] .. '.' then
  return 0
end
return 1
