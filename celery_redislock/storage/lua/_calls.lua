-- What Redis knows about task calls besides the lease: messages, claims and parked calls.
--
-- Duplicates have the same lock and "job". A "message" names one publish, and all its copies.
-- A parked call is a ticket (JSON) and a body. It is offered, which means published, at least
-- once, and its ticket is consumed once.

--#include _messages
--#include _tickets
--#include _dispatch
