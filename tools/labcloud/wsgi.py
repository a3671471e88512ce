"""Loads an OpenStack API for gunicorn."""

import importlib
import sys
from typing import Any


def load(module: str) -> Any:
    # The APIs would take gunicorn's arguments for their own.
    del sys.argv[1:]
    if module.startswith("neutron"):
        # Without an agent's plug-in to import them, some models stay unmapped.
        importlib.import_module("neutron.db.migration.models.head")
        importlib.import_module("sqlalchemy.orm").configure_mappers()
    return importlib.import_module(module).application
