"""Launches nova-uniserver-scheduler."""

# This import picks eventlet or threads, so it must come before all others.
from nova.cmd import scheduler

from nova_uniserver.cmd.launch import launch


def main() -> None:
    launch(
        scheduler.main,
        "nova-scheduler",
        "nova_uniserver.scheduler.manager.UniServerSchedulerManager",
    )
