"""The app for a worker: it has the pages' tasks, and makes none of their calls."""

import ast

from tests.docs.pages import blocks_at
from tests.docs.reader import FRAGMENTS, app, namespace


def _names_in(nodes):
    return {name.id for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name)}


def _declarations(source):
    """Imports and definitions, with the assignments that their decorators need."""
    statements = ast.parse(source).body
    needed = _names_in(d for node in statements for d in getattr(node, "decorator_list", ()))
    kept = [
        node
        for node in statements
        if isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)
        or (isinstance(node, ast.Assign) and _names_in(node.targets) & needed - {"app"})
    ]
    return ast.Module(kept, [])


for page in FRAGMENTS:
    source = "\n".join(blocks_at(page, app.conf.broker_url))
    exec(compile(_declarations(source), f"<{page}>", "exec"), namespace(page))
