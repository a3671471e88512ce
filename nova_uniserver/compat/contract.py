"""Checks that this Nova has each internal that contract.txt lists."""

import importlib.metadata
import importlib.resources
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

#: The newest release that the tests have run on.
TESTED = 34


class Internal(NamedTuple):
    #: compute, scheduler or both.
    service: str
    #: all, claiming (where the scheduler claims in placement) or old.
    releases: str
    name: str
    #: The parameters that it must begin with. After "..." it may demand more.
    parameters: list[str] | None


def internals() -> Iterator[Internal]:
    text = importlib.resources.files(__package__).joinpath("contract.txt").read_text()
    for line in text.splitlines():
        if line and not line.startswith("#"):
            service, releases, call = line.split(maxsplit=2)
            name, bracket, inside = call.partition("(")
            parameters = inside.rstrip(")").replace(",", " ").split()
            yield Internal(service, releases, name, parameters if bracket else None)


def breaches(service: str, *, libvirt: bool = True) -> list[str]:
    """Return how this Nova differs from what the service needs.

    Nova's objects must have been registered. Checking the libvirt driver imports it,
    which takes 20 MiB that a host with another driver would never use.
    """
    from nova_uniserver.compat import abilities

    kind = "claiming" if abilities.CLAIMS else "old"
    found = (
        breach(each)
        for each in internals()
        if each.service in (service, "both") and each.releases in (kind, "all")
        if libvirt or not each.name.startswith("nova.virt.libvirt")
    )
    return list(filter(None, found))


def breach(internal: Internal) -> str | None:
    """Return how this internal differs from the contract, or None."""
    try:
        found = pkgutil.resolve_name(internal.name)
    except (ImportError, AttributeError):
        return f"{internal.name} is missing"
    if internal.parameters is None:
        return None
    wanted = [name for name in internal.parameters if name != "..."]
    have = [
        each
        for each in inspect.signature(_unwrapped(found)).parameters.values()
        if each.name not in ("self", "cls")
        and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    ]
    names, more = [each.name for each in have], have[len(wanted) :]
    demands = any(each.default is each.empty for each in more)
    if names[: len(wanted)] == wanted and (not demands or "..." in internal.parameters):
        return None
    expected = ", ".join(internal.parameters)
    return f"{internal.name} takes ({', '.join(names)}), not ({expected})"


def _unwrapped(function: Any) -> Any:
    """Return the function inside Nova's decorators, which hide its signature."""
    function = inspect.unwrap(function)
    if "<locals>" in function.__qualname__:
        for each in inspect.getclosurevars(function).nonlocals.values():
            if inspect.isfunction(each):
                return _unwrapped(each)
    return function


def untested() -> str | None:
    """Return Nova's version, if it is newer than any that has been tested."""
    version = importlib.metadata.version("nova")
    return version if int(version.partition(".")[0]) > TESTED else None


if __name__ == "__main__":
    # For `check`, which must not load Nova itself.
    importlib.import_module("nova.cmd.compute")
    importlib.import_module("nova.objects").register_all()
    print(*sorted({b for each in sys.argv[1:] for b in breaches(each)}), sep="; ")
