"""Two workers and two beats share a periodic cache refresh. Run it with `make demo`."""
