"""Connections, Lua scripts and the stores that run them."""
