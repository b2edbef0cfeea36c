"""Leases in time: waiting for one, renewing it, and noticing that it is lost."""
