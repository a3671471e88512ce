"""Runs one of Nova's services with a manager of ours."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nova import service
from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cmd import refusal
from nova_uniserver.compat import contract
from nova_uniserver.exception import BadInput
from nova_uniserver.reporting import events, outlets


def launch(nova_main: Callable[[], None], binary: str, manager: str) -> None:
    """Run Nova's main function, with the manager class at this import path."""
    service.SERVICE_MANAGERS[binary] = manager
    # oslo.config finds nova-compute.conf, and oslo.log names its file, by this.
    own, sys.argv[0] = sys.argv[0], str(Path(sys.argv[0]).with_name(binary))
    create = service.Service.create

    def check_then_create(*args: Any, **kwargs: Any) -> Any:
        # A list of processes should show which launcher this is.
        sys.argv[0] = own
        # Nova waits for its conductor before it builds a manager. A typing mistake
        # should not take that long to show.
        outlets.check(conf.checked(cfg.CONF))
        _check_nova(binary.removeprefix("nova-"))
        return create(*args, **kwargs)

    service.Service.create = check_then_create
    with refusal.in_one_line():
        nova_main()


def _check_nova(role: str) -> None:
    libvirt = "libvirt" in (cfg.CONF.compute_driver or "")
    if breaches := contract.breaches(role, libvirt=libvirt):
        raise BadInput(
            f"this Nova differs from those that we know: {'; '.join(breaches)}"
        )
    if version := contract.untested():
        events.LOG.warning(
            "Nova %s is newer than the last that nova-uniserver was tested with (%d).",
            version,
            contract.TESTED,
        )
