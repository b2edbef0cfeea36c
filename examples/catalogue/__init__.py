"""A product catalogue on SQLite, read by a crowd with and without the cache."""
