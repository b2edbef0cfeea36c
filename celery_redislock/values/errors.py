"""The errors. Result backends rebuild them from `args`, so `args` holds all their state."""


class LockError(Exception):
    """The base of every error that this library raises."""

    def __str__(self) -> str:
        return str(self.args[0]) if self.args else ""


class LockHeld(LockError):
    """The lock belongs to someone else, and the call will not wait any longer."""

    def __init__(self, message: str = "", name: str = "", holder: str | None = None) -> None:
        super().__init__(message, name, holder)
        self.name = name
        #: The holder's task id, or None if the holder is not a task.
        self.holder = holder


class LockLost(LockError):
    """The holder can no longer prove that the lock is its own."""


class LockUnavailable(LockError):
    """Redis could not be asked, or refused to answer."""


class LockConfigError(LockError):
    """An option, a setting or an argument cannot work."""
