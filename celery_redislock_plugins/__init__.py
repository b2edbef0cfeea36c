"""The entry points that every `celery` command and every pytest run import.

They stand outside `celery_redislock`, and import it only when they are used, because importing it
loads redis-py.
"""
