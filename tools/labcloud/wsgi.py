"""Serves an OpenStack API with gunicorn, in the lab and on an inherited socket."""

import importlib
import os
import socket
import sys
from typing import Any

from paste.urlmap import URLMap  # type: ignore[import-untyped]

#: An API also answers under the path that devstack gives it, by its type.
DEVSTACK_PREFIXES = {"compute": "/compute", "placement": "/placement"}
_TYPES = {"nova": "compute", "placement": "placement"}


def load(module: str) -> Any:
    # The APIs would take gunicorn's arguments for their own.
    del sys.argv[1:]
    if module.startswith("neutron"):
        # Without an agent's plug-in to import them, some models stay unmapped.
        importlib.import_module("neutron.db.migration.models.head")
        importlib.import_module("sqlalchemy.orm").configure_mappers()
    application = importlib.import_module(module).application
    if not (kind := _TYPES.get(module.partition(".")[0])):
        return application
    paths = URLMap()
    paths["/"] = paths[DEVSTACK_PREFIXES[kind]] = application
    return paths


def serve(module: str, port: str, inherited: str) -> None:
    # Given one descriptor, gunicorn ignores every address.
    inside = socket.create_server(("", int(port)))
    inside.set_inheritable(True)
    command = [
        "gunicorn",
        f"--bind=fd://{inherited}",
        f"--bind=fd://{inside.fileno()}",
        "--worker-class=gthread",
        "--threads=16",
        "--timeout=300",
        "--graceful-timeout=2",
        "--keep-alive=0",
        "--access-logfile=-",
        # As Apache allows. Nova asks Neutron about 150 servers at once.
        "--limit-request-line=8190",
        f"tools.labcloud.wsgi:load('{module}')",
    ]
    os.execvp(command[0], command)


if __name__ == "__main__":
    serve(*sys.argv[1:])
