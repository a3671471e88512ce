"""Launches nova-uniserver-scheduler."""

from nova_uniserver.cmd import refusal

with refusal.in_one_line():
    # This import picks eventlet or threads, so it must come before all others. Newer
    # releases parse nova.conf for that.
    from nova.cmd import scheduler

from nova_uniserver.cmd.launch import launch


def main() -> None:
    launch(
        scheduler.main,
        "nova-scheduler",
        "nova_uniserver.scheduler.manager.UniServerSchedulerManager",
    )
