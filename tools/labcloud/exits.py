"""Ends a command that uses the lab with one line, whatever stops it."""

import signal
import sys
from collections.abc import Callable

from keystoneauth1.exceptions import ClientException

from tools.labcloud.plan import CONTROL, HOME, LabError


def run(main: Callable[[], int], name: str) -> None:
    # So that a lab that is being started or used is taken down.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(f"{name}: terminated"))
    try:
        sys.exit(main())
    except LabError as error:
        sys.exit(f"{name}: {error}")
    except ClientException as error:
        sys.exit(f"{name}: {error.message}; read the APIs' logs in {HOME / CONTROL}")
    except KeyboardInterrupt:
        sys.exit(f"{name}: interrupted")
