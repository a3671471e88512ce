"""Launches nova-uniserver-compute."""

from nova_uniserver.cmd import refusal

with refusal.in_one_line():
    # This import picks eventlet or threads, so it must come before all others. Newer
    # releases parse nova.conf for that.
    from nova.cmd import compute

from nova_uniserver.cmd.launch import launch


def main() -> None:
    launch(
        compute.main,
        "nova-compute",
        "nova_uniserver.compute.manager.UniServerComputeManager",
    )
