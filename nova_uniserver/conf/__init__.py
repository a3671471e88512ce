"""The options, and their one conversion into frozen settings.

Each module names its group as GROUP and its options as OPTS, and has the
functions that turn them into what the rest of the product takes.
"""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from oslo_config import cfg

from nova_uniserver.conf import (
    auth,
    bucket,
    drain,
    evacuation,
    fencing,
    flipflop,
    health,
    injector,
    margins,
    placement,
    preemption,
    priority,
    recovery,
    reporting,
    service,
    simulation,
    sources,
    trend,
)
from nova_uniserver.exception import BadInput

__all__ = [
    "auth",
    "drain",
    "evacuation",
    "fencing",
    "health",
    "injector",
    "margins",
    "placement",
    "preemption",
    "priority",
    "recovery",
    "simulation",
    "sources",
]

_MODULES = (
    service,
    priority,
    placement,
    health,
    trend,
    bucket,
    flipflop,
    sources,
    injector,
    margins,
    drain,
    preemption,
    recovery,
    fencing,
    evacuation,
    reporting,
    auth,
    simulation,
)


def list_opts() -> list[tuple[str, list[cfg.Opt]]]:
    """Every group with its options, as oslo-config-generator wants them."""
    groups: dict[str, list[cfg.Opt]] = {}
    for module in _MODULES:
        groups.setdefault(module.GROUP, []).extend(module.OPTS)
    return list(groups.items())


def register(conf: cfg.ConfigOpts) -> None:
    for group, opts in list_opts():
        conf.register_opts(opts, group=group)


def checked(conf: cfg.ConfigOpts) -> cfg.ConfigOpts:
    """A service's own configuration, with our options registered and checked."""
    register(conf)
    check(conf)
    return conf


def load(files: Sequence[str] = (), *, strict: bool = True) -> cfg.ConfigOpts:
    """Our options from these files and directories alone, and if strict, checked."""
    conf = cfg.ConfigOpts()
    register(conf)
    files = [
        str(each)
        for path in map(Path, files)
        for each in sorted(path.glob("*.conf")) or [path]
    ]
    for name in files:
        try:
            Path(name).read_text(encoding="utf-8")
        except (OSError, UnicodeError) as error:
            raise BadInput(f"{name}: cannot be read: {error}") from None
    try:
        conf(
            [f"--config-file={name}" for name in files],
            default_config_files=[],
            default_config_dirs=[],
        )
    except cfg.Error as error:
        raise BadInput(" ".join(str(error).split())) from None
    if strict:
        check(conf)
    return conf


def check(conf: cfg.ConfigOpts) -> None:
    """Refuse a bad value or a misspelt name now.

    oslo.config would raise the first only when it is used and would ignore the
    second, so that a misspelt dry_run would let a host act.
    """
    known = {group: [opt.dest for opt in opts] for group, opts in list_opts()}
    places = {}
    for path, group, name in _written(conf):
        places[group, name] = f"{path}: "
        if group not in known:
            raise BadInput(f"{path}: [{group}]: no such group{_hint(group, known)}")
        # Each auth plug-in brings options of its own, and says which it misses.
        if name not in known[group] and group != auth.GROUP:
            raise BadInput(
                f"{path}: [{group}] {name}: no such option{_hint(name, known[group])}"
            )
    for group, names in known.items():
        for name in names:
            try:
                conf[group][name]
            except (cfg.Error, ValueError) as error:
                cause = " ".join(str(error).rpartition(" is not valid: ")[2].split())
                place = places.get((group, name), "")
                raise BadInput(f"{place}[{group}] {name}: {cause}") from None


def _written(conf: cfg.ConfigOpts) -> Iterator[tuple[Path, str, str]]:
    """The file, group and name of each option that is set in a group of ours."""
    paths = [Path(name).expanduser() for name in conf.config_file or ()]
    for directory in conf.config_dirs:
        paths += sorted(Path(directory).glob("*.conf"))
    for path in paths:
        sections: dict[str, dict[str, list[str]]] = {}
        cfg.ConfigParser(str(path), sections).parse()
        for section, options in sections.items():
            if section.lower().startswith("uniserver"):
                for name in options:
                    yield path, section.lower(), name


def _hint(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), list(choices), n=1)
    return f"; did you mean {close[0]}?" if close else ""
