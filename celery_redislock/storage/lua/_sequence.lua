-- A bidder's requests can overtake each other. So it numbers its confirmations and undos, and a
-- record that one of them has written is left alone by those that were sent before.

local function is_newer(record, sequence)
  return tonumber(record:match('"sequence":(%d+)}$') or 0) > tonumber(sequence)
end
