"""The fleet as the commands that only look at it see it."""

import collections
import logging
import socket
from collections.abc import Sequence
from typing import Any

from nova_uniserver import conf
from nova_uniserver.cli import arguments, fleet, output
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks import published_settings
from nova_uniserver.cloud.marks.aggregate import Marks, MarkStore, RecoveryStage
from nova_uniserver.cloud.server import Server
from nova_uniserver.conf import nova
from nova_uniserver.policy import priority_audit
from nova_uniserver.policy.priority import HIGHEST, LOWEST
from nova_uniserver.status import hosts, settings_in_force
from nova_uniserver.status.hosts import HostOverview
from nova_uniserver.status.servers import ServerList, ServerStatus

LOG = logging.getLogger(__name__)
_RECOVERY = {RecoveryStage.FENCING: "fencing", RecoveryStage.OFF: "fenced"}


class Survey:
    """Goes by the options that the services have published, or else by nova.conf."""

    def __init__(self, api: ComputeApi, config_files: Sequence[str]) -> None:
        self.api, self.options = api, conf.load(nova.files(config_files))
        self.marks = self._adopt_published_options()
        self.hosts = hosts.hosts(api, self.marks)
        self.roll = ServerList(api, self.marks, self.hosts, self.options)
        self._priorities = conf.priority.settings(self.options)
        self._warn_of_other_rules()

    def host(self, name: str) -> HostOverview:
        arguments.check_known(name, self.hosts, fleet.NO_SUCH_HOST)
        return self.hosts[name]

    def describe(self, host: HostOverview, servers: Sequence[Server]) -> dict[str, Any]:
        told, status = host.summary, host.status
        counts = collections.Counter(s.rank(self._priorities).priority for s in servers)
        return {
            "host": host.name,
            "service": _service(host),
            "state": status.state.value if told else None,
            "since": output.moment(told.since) if told else None,
            "reason": told.reason if told else "it runs stock Nova",
            "part": told.part or None if told else None,
            "drill_ends": output.moment(told.drill_ends) if told else None,
            "margins": status.margins.value if told else None,
            "blind": status.blind if told else None,
            "dry_run": status.dry_run if told else None,
            "store": status.store or None,
            "paused": output.moment(host.paused_until),
            "rack": host.rack,
            "quarantined": output.moment(host.quarantined_until),
            "servers": {
                f"priority {each}": counts[each]
                for each in range(HIGHEST, LOWEST - 1, -1)
                if counts[each]
            },
            "drain": self._progress(host),
        }

    def _adopt_published_options(self) -> Marks:
        fencing = self.options.uniserver_fencing
        rack_key = fencing.rack_key
        marks = MarkStore(self.api, rack_key).read()
        settings_in_force.adopt(self.options, marks)
        # A service in a dry run publishes nothing, so only its own node can tell.
        active = settings_in_force.running(marks, published_settings.RECOVERY)
        if any(each.host != socket.gethostname() for each in active):
            self.options.set_override("dry_run", False, "uniserver")
        if fencing.rack_key == rack_key:
            return marks
        return MarkStore(self.api, fencing.rack_key).read()

    def _warn_of_other_rules(self) -> None:
        """Warn if a service ranks servers otherwise than this command does."""
        own = conf.shared.summary(
            conf.shared.values(self.options, conf.shared.PRIORITY)
        )
        services = {
            "this command": own,
            **settings_in_force.of_fleet(self.marks, self.hosts),
        }
        for each in priority_audit.differences(services):
            LOG.warning("What is shown may be wrong, because %s.", each.cause)

    def _progress(self, host: HostOverview) -> dict[str, int] | None:
        if not host.draining:
            return None
        entries, moved = self.roll.on_draining(host)
        counts = collections.Counter(each.status for each in entries)
        left = {
            each.value: counts[each] for each in reversed(ServerStatus) if counts[each]
        }
        return {"moved": moved, **left}


def _service(host: HostOverview) -> str:
    if host.recovery:
        return _RECOVERY.get(host.recovery.stage, "returning")
    life = "forced down" if host.service.forced_down else "up" if host.alive else "down"
    return f"{life}, disabled" if host.service.disabled else life
