"""Finds the plug-ins that options name."""

from typing import Any

import stevedore

from nova_uniserver.exception import BadInput


def installed(namespace: str) -> dict[str, Any]:
    """Return what each plug-in's entry point refers to, by name."""
    manager: Any = stevedore.ExtensionManager(namespace)
    return {name: manager[name].plugin for name in sorted(manager.names())}


def load(namespace: str, name: str, option: str) -> Any:
    plugins = installed(namespace)
    if name not in plugins:
        raise BadInput(
            f"{option}: {name!r} is not installed or cannot be loaded; "
            f"choose from {', '.join(plugins)}"
        )
    return plugins[name]
