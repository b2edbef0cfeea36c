"""The leases of the tasks in tasks.py, in seconds."""

from tests.support.stalls import SHORT_LEASE, STALL

LEASE = SHORT_LEASE
#: For tests that time an interrupt: a tenth of it has to outlast a stall.
LONG_LEASE = 11 * STALL
