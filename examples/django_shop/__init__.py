"""Singleton tasks under Django. README.md has the commands."""

from examples.django_shop.celery import app

__all__ = ["app"]
