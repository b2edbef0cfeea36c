"""Singleton tasks: the lock around a Celery task, and what happens to calls that meet it."""
