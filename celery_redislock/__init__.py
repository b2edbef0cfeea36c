"""Run a Celery job once: Redis locks for tasks, plain code and caches."""
