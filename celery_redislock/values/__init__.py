"""Errors, options, keys and periods: plain values that touch no socket."""
