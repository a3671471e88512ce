"""Nova's metadata service, on the control node's address in the guests' network.

It knows a guest by its address, so it needs no proxy of Neutron's. It does not have the
usual link-local address, and listens only inside the lab's namespaces.
"""

import contextlib
from collections.abc import Iterator

from tools.labcloud import configs
from tools.labcloud.node import Node
from tools.labcloud.plan import CONTROL
from tools.labcloud.switches import GUESTS

_SERVICE, _PORT = "nova-metadata", 8775
_ADDRESS = f"{GUESTS.network}.1:{_PORT}"
URL = f"http://{_ADDRESS}"


@contextlib.contextmanager
def serving() -> Iterator[None]:
    control = Node(CONTROL)
    command = [
        *("gunicorn", f"--bind={_ADDRESS}", "--worker-class=gthread", "--threads=4"),
        *("--timeout=300", "--access-logfile=-"),
        "tools.labcloud.wsgi:load('nova.wsgi.metadata')",
    ]
    control.spawn(_SERVICE, command, {"OS_NOVA_CONFIG_DIR": str(configs.DIRECTORY)})
    try:
        control.await_service(_SERVICE, lambda: control.listens(_PORT))
        yield
    finally:
        control.stop(_SERVICE, cleanly=False)
