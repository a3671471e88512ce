"""The options, and their one conversion into frozen settings.

Each module names its group as GROUP and its options as OPTS, and has the
functions that turn them into what the rest of the product takes.
"""

from collections.abc import Sequence
from pathlib import Path

from oslo_config import cfg

from nova_uniserver.conf import (
    auth,
    bmc,
    bucket,
    capacity,
    drain,
    evacuation,
    fencing,
    files,
    flipflop,
    governor,
    guests,
    health,
    injector,
    margins,
    meters,
    notices,
    pages,
    placement,
    power,
    preemption,
    priority,
    recovery,
    reporting,
    service,
    simulation,
    sources,
    spread,
    storage,
    trend,
)
from nova_uniserver.conf import shared as shared
from nova_uniserver.exception import BadInput

#: The most that a file given to a command may hold. Nova's whole sample has 0.2 MiB.
MAX_BYTES = 4 * 2**20

_MODULES = (
    service,
    priority,
    placement,
    health,
    spread,
    trend,
    bucket,
    flipflop,
    pages,
    sources,
    bmc,
    injector,
    margins,
    meters,
    guests,
    storage,
    drain,
    preemption,
    notices,
    recovery,
    fencing,
    evacuation,
    capacity,
    power,
    governor,
    reporting,
    auth,
)


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """Return the services' groups and options, for the sample nova.conf."""
    groups: dict[str, list[cfg.Opt]] = {}
    for module in _MODULES:
        groups.setdefault(module.GROUP, []).extend(module.OPTS)
    return list(groups.items())


def list_simulation_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """Return the options that only nova-uniserver simulate reads."""
    return [(simulation.GROUP, simulation.OPTS)]


def register(conf: cfg.ConfigOpts) -> None:
    for group, opts in list_opts() + list_simulation_opts():
        conf.register_opts(opts, group=group)


def checked(conf: cfg.ConfigOpts) -> cfg.ConfigOpts:
    """Register and check our options in a service's configuration, and return it."""
    register(conf)
    check(conf)
    return conf


def load(paths: Sequence[str] = (), *, strict: bool = True) -> cfg.ConfigOpts:
    """Read our options from these files and directories. If strict, check them."""
    conf = cfg.ConfigOpts()
    register(conf)
    names = [
        str(each)
        for path in map(Path, paths)
        for each in sorted(path.glob("*.conf")) or [path]
    ]
    for name in names:
        _check_readable(name)
    try:
        conf(
            [f"--config-file={name}" for name in names],
            default_config_files=[],
            default_config_dirs=[],
        )
    except cfg.Error as error:
        raise BadInput(files.explain(error)) from None
    except UnicodeError as error:
        raise BadInput(f"{', '.join(names)}: {files.explain(error)}") from None
    if strict:
        check(conf)
    return conf


def check(conf: cfg.ConfigOpts) -> None:
    """Refuse a bad value, or an option that is misspelt or misplaced, now.

    oslo.config would raise the first only when it is used and would ignore the
    others, so that a misplaced dry_run would let a service act.
    """
    groups = list_opts() + list_simulation_opts()
    known = {group: {opt.dest: opt for opt in opts} for group, opts in groups}
    written = files.assignments(conf)
    files.check_places(conf, written, known)
    places = {(each.group, each.name): f"{each.path}: " for each in written}
    for group, names in known.items():
        for name in names:
            try:
                conf[group][name]
            except (cfg.Error, ValueError) as error:
                cause = " ".join(str(error).rpartition(" is not valid: ")[2].split())
                place = places.get((group, name), "")
                raise BadInput(f"{place}[{group}] {name}: {cause}") from None
    files.check_values(written, known)


def _check_readable(name: str) -> None:
    try:
        with Path(name).open(encoding="utf-8") as file:
            text = file.read(MAX_BYTES + 1)
    except (OSError, UnicodeError) as error:
        raise BadInput(f"{name}: cannot be read: {error}") from None
    if len(text) > MAX_BYTES:
        raise BadInput(f"{name}: is over the limit of {MAX_BYTES >> 20} MiB")
