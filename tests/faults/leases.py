"""The leases of the tasks in tasks.py, in seconds."""

LEASE = 2
#: For tests that time an interrupt: a tenth of it has to outlast a busy machine's delays.
LONG_LEASE = 6
