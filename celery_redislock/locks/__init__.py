"""`Locks` and `Lock`: the lock as application code sees it."""
