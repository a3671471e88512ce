"""Checks that hosts see their errors and can read their margins. Nothing is set."""

import contextlib
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks import firmware
from nova_uniserver.checks.node import (
    Node,
    failure,
    success,
    warning,
)
from nova_uniserver.compute import admin_socket
from nova_uniserver.compute.health import state_file
from nova_uniserver.compute.margins.controller import MarginController
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component
from nova_uniserver.policy.names import some
from nova_uniserver.sources import reader

_SOURCE_REMEDY = (
    "Load the EDAC driver, let the service's user read each source, or change "
    "[uniserver_sources] enabled"
)


def check_sources(node: Node) -> Iterator[Result]:
    if node.computes:
        blind, causes, answered = _blindness(node)
        if blind:
            yield failure(f"This host is blind: {'; '.join(causes)}", _SOURCE_REMEDY)
        elif causes:
            yield warning("; ".join(causes), _SOURCE_REMEDY)
        settings = conf.sources.settings(node.options)
        if hidden := firmware.finding(settings, answered):
            yield warning(hidden, firmware.remedy(settings))
        if conf.injector.settings(node.options):
            yield warning(
                "The injector is on, so made-up errors count beside the real ones",
                "Turn [uniserver_injector] enabled off, unless this is a test",
            )
    if node.controls:
        hosts = node.hosts.values()
        if unseen := [each.name for each in hosts if each.usable and each.status.blind]:
            yield warning(f"Blind: {some(unseen)}", "Run nova-uniserver check there")
    whose = "Each source" if node.computes else "On each host a source for memory"
    yield success(f"{whose} works")


def _blindness(node: Node) -> tuple[bool, list[str], Collection[str]]:
    """Return whether this host is blind, each fault, and the sources that were read.

    A running service is asked first, since it may have other rights than the caller.
    """
    options = node.options
    path = state_file.location(options.state_path, options.host)
    settings = conf.sources.settings(options)
    sources = reader.linux_sources(settings)
    with contextlib.suppress(BadInput):
        report = admin_socket.call(
            path.with_suffix(admin_socket.SUFFIX), {"command": "explain"}
        )
        found = report["blind"], report.get("unwatched", {}), report["source_faults"]
        return *_causes(*found), _read_by_service(path)
    if not sources and conf.injector.settings(options):
        return False, [], ()
    result = reader.Reader(sources, {}, rebooted=False, timeout=settings.timeout).read(
        0, wait_for_all=True
    )
    return *_causes(result.blind, result.unwatched, result.faults), result.cursors


def _read_by_service(path: Path) -> Collection[str]:
    with contextlib.suppress(state_file.UnreadableStateFile):
        if record := state_file.load(path):
            return record.cursors
    return ()


def _causes(
    blind: bool, unwatched: Mapping[Component, str], faults: Sequence[str]
) -> tuple[bool, list[str]]:
    """Return whether the host is blind, and each cause once."""
    why = unwatched.get(Component.MEMORY, "")
    causes = [each for each in (why, *(f for f in faults if f not in why)) if each]
    return blind, causes or ["see the service's log"] * blind


def check_margins(node: Node) -> Iterator[Result]:
    commands = conf.margins.commands(node.options) if node.computes else None
    if commands is None:
        return
    remedy = "Fix it in [uniserver_margins]"
    for mode, (program, *_) in commands.switch.items():
        if not shutil.which(program):
            yield failure(f"{mode}_command: {program} is not installed", remedy)
    settings = conf.margins.settings(node.options)
    if fault := MarginController(
        node.options.host, settings, commands, dry_run=True
    ).read_back():
        yield failure(fault, remedy)
    yield success("They can be read")
