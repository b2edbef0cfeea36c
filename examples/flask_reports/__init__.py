"""Singleton tasks under Flask. README.md has the commands."""
