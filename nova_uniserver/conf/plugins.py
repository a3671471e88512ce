"""Finds the plug-ins that options name."""

from typing import Any

import stevedore

from nova_uniserver.exception import BadInput


def names(namespace: str) -> list[str]:
    """The installed plug-ins."""
    manager: Any = stevedore.ExtensionManager(namespace)
    return sorted(manager.names())


def load(namespace: str, name: str, option: str) -> Any:
    """What the plug-in's entry point refers to."""
    manager: Any = stevedore.NamedExtensionManager(
        namespace, [name], warn_on_missing_extension=False
    )
    if name not in manager.names():
        raise BadInput(
            f"{option}: {name!r} is not installed or cannot be loaded; "
            f"choose from {', '.join(names(namespace))}"
        )
    return manager[name].plugin
