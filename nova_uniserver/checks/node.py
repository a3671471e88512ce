"""What the checks share: this node, and the cloud as its credentials show it."""

import dataclasses
import functools
from collections.abc import Collection, Iterable

from oslo_config import cfg
from oslo_upgradecheck.upgradecheck import Code, Result

from nova_uniserver import conf
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore
from nova_uniserver.conf import nova
from nova_uniserver.status import hosts, settings_in_force

COMPUTE, SCHEDULER, RECOVERY = "compute", "scheduler", "recovery"


@dataclasses.dataclass
class Node:
    options: cfg.ConfigOpts
    roles: Collection[str]

    @property
    def controls(self) -> bool:
        """Return whether this is a controller. Only those have a login to the APIs."""
        return SCHEDULER in self.roles or RECOVERY in self.roles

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


def failure(cause: str, remedy: str) -> Result:
    return Result(Code.FAILURE, f"{cause.rstrip('.')}. {remedy}.")


def warning(cause: str, remedy: str) -> Result:
    return Result(Code.WARNING, f"{cause.rstrip('.')}. {remedy}.")


def verdict(findings: Iterable[Result], success: str) -> Result:
    """Join the findings, the worst first. Without any, return the success."""
    if ranked := sorted(findings, key=lambda each: -each.code):
        return Result(ranked[0].code, " ".join(str(each.details) for each in ranked))
    return Result(Code.SUCCESS, f"{success}.")
