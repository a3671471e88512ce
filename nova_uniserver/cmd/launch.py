"""Runs one of Nova's services with a manager of ours."""

import sys
from collections.abc import Callable

from nova import service

from nova_uniserver.exception import BadInput


def launch(nova_main: Callable[[], None], binary: str, manager: str) -> None:
    service.SERVICE_MANAGERS[binary] = manager
    try:
        nova_main()
    except BadInput as error:
        sys.exit(f"Cannot start: {error}")
