"""The reader's side of a page: the app, and the functions that the page leaves to them."""

from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

from tests.docs.pages import blocks_at
from tests.support import Journal, make_app

#: The pages whose blocks follow one another, in an app that the reader already has.
FRAGMENTS = ("beat", "cache", "keys", "locks", "policies", "recipes", "reference")
_RECORDED = ("post_webhook", "rebuild", "reduce_stock", "save", "transfer")
_RECORDED += ("update_search_index", "write_page")

app = make_app()
journal = Journal()


def _record(name, *args, **kwargs):
    journal.record(name, args=args, **kwargs)


class _Rows(list):
    """As much of a Django query set as the manual uses."""

    def filter(self, id):
        _record("query", id)
        return _Rows(row for row in self if row["id"] == id)

    def values(self):
        return self

    def values_list(self, column, flat):
        return _Rows(row[column] for row in self)

    def first(self):
        return self[0] if self else None

    def iterator(self):
        return iter(self)


def namespace(page):
    return {name: partial(_record, name) for name in _RECORDED} | {
        "__name__": f"tests.docs.{page}",
        "app": app,
        "index_is_stale": lambda shop: shop == "stale",
        "new_product": SimpleNamespace(id=8),
        "order": "the order",
        "pages_left": lambda export_id: [1, 2],
        "Product": SimpleNamespace(objects=_Rows([{"id": 7}])),
        "transaction": SimpleNamespace(atomic=nullcontext),
    }


def follow(page, after_block=lambda defined: None):
    """Runs the page's blocks in order, and returns what they defined."""
    defined = namespace(page)
    for number, source in enumerate(blocks_at(page, app.conf.broker_url), 1):
        exec(compile(source, f"<{page}, block {number}>", "exec"), defined)
        after_block(defined)
    return SimpleNamespace(**defined)
