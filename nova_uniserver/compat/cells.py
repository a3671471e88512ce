"""Reaches the databases that hold servers. An old scheduler knows only its own."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from nova import context as nova_context
from nova import exception, objects

from nova_uniserver.compat import abilities

_PACKAGE = "nova.db.main" if abilities.CELLS else "nova.db.sqlalchemy"
db: Any = importlib.import_module(f"{_PACKAGE}.api")
models: Any = importlib.import_module(f"{_PACKAGE}.models")
#: Both the UUID and the mapping of the one cell.
ONLY = "only"
# Seconds. Nova itself waits 60 for a cell.
_BRIEFLY = 3


def by_uuid(host_manager: Any) -> dict[str, Any]:
    return dict(host_manager.cells) if abilities.CELLS else {ONLY: ONLY}


def of(spec: Any) -> Any:
    """Return the cell of a server that exists already. A new one has none."""
    if not abilities.CELLS:
        return None if awaits_its_build(spec.instance_uuid) else ONLY
    if "requested_destination" not in spec or spec.requested_destination is None:
        return None
    destination = spec.requested_destination
    return destination.cell if "cell" in destination else None


def awaits_its_build(server: str) -> bool:
    admin = nova_context.get_admin_context()
    try:
        objects.BuildRequest.get_by_instance_uuid(admin, server)
    except exception.BuildRequestNotFound:
        return False
    return True


def aim(context: Any, cell: Any) -> None:
    if abilities.CELLS:
        nova_context.set_target_cell(context, cell)


@contextlib.contextmanager
def as_admin(cell: Any) -> Iterator[Any]:
    context = nova_context.get_admin_context()
    aim(context, cell)
    yield context


def query_all(query: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Return the answers of the cells that give one."""
    admin = nova_context.get_admin_context()
    if not abilities.CELLS:
        return [query(admin, *arguments)]
    answers = nova_context.scatter_gather_skip_cell0(admin, query, *arguments)
    return [a for a in answers.values() if not nova_context.is_cell_failure_sentinel(a)]


def query_briefly(
    query: Callable[..., Any], *arguments: Any, among: Any = None
) -> list[Any]:
    """Return an answer for each cell, or None for one that gives none in seconds."""
    admin = nova_context.get_admin_context()
    if not abilities.CELLS:
        return [query(admin, *arguments)]
    if among is None:
        among = objects.CellMappingList.get_all(admin)
    among = [each for each in among if not each.is_cell0()]
    answers = nova_context.scatter_gather_cells(
        admin, among, _BRIEFLY, query, *arguments
    )
    failed = nova_context.is_cell_failure_sentinel
    return [None if failed(each) else each for each in answers.values()]
