"""Do our intervals and timeouts agree with Nova's?"""

from collections.abc import Iterator

from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver import conf
from nova_uniserver.checks.node import (
    RECOVERY,
    SCHEDULER,
    Node,
    failure,
    verdict,
    warning,
)
from nova_uniserver.policy.names import some
from nova_uniserver.policy.recovery import heartbeats
from nova_uniserver.policy.scheduling import preemption


def check(node: Node) -> Result:
    return verdict(_findings(node), "They agree")


def _findings(node: Node) -> Iterator[Result]:
    options = node.options
    if options.service_down_time <= options.report_interval:
        yield failure(
            "Nova would take a host for down between two heartbeats",
            "Set service_down_time to several times report_interval",
        )
    if SCHEDULER in node.roles:
        settings = conf.preemption.settings(options)
        allowed, _ = preemption.patience(options.long_rpc_timeout, settings)
        if settings.preempt_on and allowed <= options.shutdown_timeout:
            yield warning(
                f"A victim has {allowed:g} s to go, and may take "
                f"{options.shutdown_timeout} s only to shut down",
                "Raise [uniserver_preemption] timeout and long_rpc_timeout, or lower "
                "shutdown_timeout",
            )
    if RECOVERY in node.roles:
        fencing = conf.fencing.settings(options)
        needs = {
            name: heartbeats.shortest_silence(
                told.report_interval, fencing.watch_interval
            )
            for name, host in node.hosts.items()
            if (told := host.summary)
        }
        if slow := [h for h, least in needs.items() if least > fencing.guards.silence]:
            yield failure(
                f"The heartbeats of {some(slow)} are too far apart for the silence",
                f"Raise [uniserver_fencing] silence to {max(needs.values()):g}, or "
                "lower their report_interval",
            )
