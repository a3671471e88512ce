"""What the checks share: this node, and the cloud as its credentials show it."""

import functools
from collections.abc import Iterable, Sequence

from oslo_config import cfg
from oslo_upgradecheck.upgradecheck import Code, Result

from nova_uniserver import conf
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore
from nova_uniserver.conf import nova
from nova_uniserver.status import hosts, settings_in_force

COMPUTE, SCHEDULER, RECOVERY = "compute", "scheduler", "recovery"


class Node:
    def __init__(self, options: cfg.ConfigOpts, roles: Sequence[str] | None) -> None:
        """Without roles, take those that the options suggest."""
        self.options, self.roles = options, roles or _suggested_roles(options)
        self.computes = COMPUTE in self.roles
        self.schedules = SCHEDULER in self.roles
        self.recovers = RECOVERY in self.roles
        #: Whether this is a controller. Only those have a login to the APIs.
        self.controls = self.schedules or self.recovers

    @functools.cached_property
    def compute(self) -> ComputeApi:
        return ComputeApi(conf.auth.access(self.options))

    @functools.cached_property
    def marks(self) -> Marks:
        return MarkStore(self.compute, self.options.uniserver_fencing.rack_key).read()

    @functools.cached_property
    def hosts(self) -> dict[str, hosts.HostOverview]:
        return hosts.hosts(self.compute, self.marks)

    def options_in_force(self) -> cfg.ConfigOpts:
        """Return the node's options, with the services' values for those that it lacks.

        What its files do set stays, so that a change can be checked before a restart.
        """
        options = nova.register(conf.load(self.options.config_file, strict=False))
        settings_in_force.adopt(options, self.marks, keep_own=True)
        return options


def _suggested_roles(options: cfg.ConfigOpts) -> list[str]:
    signs = {
        COMPUTE: options.compute_driver,
        SCHEDULER: options.api_database.connection,
        RECOVERY: options.uniserver_fencing.devices_file,
    }
    return [role for role, sign in signs.items() if sign] or [RECOVERY]


def failure(cause: str, remedy: str) -> Result:
    return Result(Code.FAILURE, f"{cause.rstrip('.')}. {remedy}.")


def warning(cause: str, remedy: str) -> Result:
    return Result(Code.WARNING, f"{cause.rstrip('.')}. {remedy}.")


def success(summary: str) -> Result:
    """Return what a check shows if it finds no failure and no warning."""
    return Result(Code.SUCCESS, f"{summary}.")


def verdict(findings: Iterable[Result]) -> Result | None:
    """Join a check's findings, the worst first. Return None if it has none."""
    ranked = sorted(findings, key=lambda each: -each.code)
    if problems := [str(each.details) for each in ranked if each.code != Code.SUCCESS]:
        return Result(ranked[0].code, " ".join(problems))
    return ranked[0] if ranked else None
