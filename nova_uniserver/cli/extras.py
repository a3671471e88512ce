"""Refuses a command whose optional packages are not installed."""

import importlib.util

from nova_uniserver.exception import BadInput


def require(user: str, extra: str, *modules: str) -> None:
    """Raise BadInput, naming the extra to install, if a module is missing."""
    if missing := [each for each in modules if not importlib.util.find_spec(each)]:
        remedy = f"pip install 'nova-uniserver[{extra}]'"
        raise BadInput(f"{user} needs the package {', '.join(missing)}: {remedy}")
