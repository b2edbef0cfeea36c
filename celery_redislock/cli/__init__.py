"""The subcommands of `celery locks`."""
