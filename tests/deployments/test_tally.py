"""Counting a quorum's answers."""

from itertools import permutations

import pytest

from celery_redislock.storage.tally import Tally


def view(token):
    record = b"%s %d 1 {}" % (b"a" * 32, token)
    return [1, 1, [record], [2], 0, 0, [], [None, None], None, None]


@pytest.mark.parametrize("tokens", sorted(set(permutations([7, 7, 5]))))
def test_a_holder_is_shown_with_the_token_that_a_majority_confirmed(tokens):
    [holder] = Tally(3, 2).snapshot(map(view, tokens)).holders
    assert holder.token == 7
