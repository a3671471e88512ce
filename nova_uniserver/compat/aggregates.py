"""Reads the aggregates' metadata from the API database, in every release."""

import functools
import importlib
import operator
from typing import Any

from nova import context as nova_context

from nova_uniserver.compat import abilities, cells

if abilities.CELLS:
    _manager = importlib.import_module("nova.db.api.api").context_manager
    _models: Any = importlib.import_module("nova.db.api.models")
else:
    _manager = cells.db.api_context_manager
    _models = importlib.import_module("nova.db.sqlalchemy.api_models")


def metadata(*prefixes: str) -> dict[str, str]:
    """Return all aggregates' entries whose key has such a prefix, in one query."""
    entry = _models.AggregateMetadata
    with _manager.reader.using(nova_context.get_admin_context()) as session:
        query = session.query(entry.key, entry.value)
        wanted = (entry.key.like(f"{prefix}%") for prefix in prefixes)
        return dict(query.filter(functools.reduce(operator.or_, wanted)).all())
