"""Reads from Cinder through Nova's own client. Ocata has no attachments to read."""

import importlib
from collections.abc import Callable
from typing import Any


def reader(context: Any, microversion: str) -> Callable[[str], Any]:
    """Return a function that gets the JSON of a path, with the context's token.

    Nova's own list of attachments shows neither connections nor other projects.
    """
    connect = importlib.import_module("nova.volume.cinder").cinderclient
    client = connect(context, microversion, skip_version_check=True).client
    return lambda path: client.get(path)[1]
