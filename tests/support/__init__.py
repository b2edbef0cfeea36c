"""What tasks modules import. Workers load this, so it must not import pytest."""

from tests.support.app import make_app
from tests.support.journal import Event, Journal

__all__ = ["Event", "Journal", "make_app"]
