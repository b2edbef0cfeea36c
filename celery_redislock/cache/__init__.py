"""`@cached` and `BloomFilter`: a cache that stands on the lock and on singleton tasks."""
