"""Launches nova-uniserver-compute."""

# This import picks eventlet or threads, so it must come before all others.
from nova.cmd import compute

from nova_uniserver.cmd.launch import launch


def main() -> None:
    launch(
        compute.main,
        "nova-compute",
        "nova_uniserver.compute.manager.UniServerComputeManager",
    )
