"""The socket on which a recovery service says which of its loops hang.

It is in Linux's abstract namespace. So it needs no option and no writable folder, and
it goes with its process. Only the standard library is imported, for a quick start.
"""

import contextlib
import json
import os
import re
import socket
import threading
from collections.abc import Callable
from pathlib import Path

NAME = "nova-uniserver-recovery"


def serve(hanging: Callable[[], list[str]]) -> None:
    """Answer every caller until the process ends. Nothing is read from a caller."""
    listener = socket.socket(socket.AF_UNIX)
    # The random part keeps another process from taking the name first.
    listener.bind(f"\0{_prefix()}/{os.getpid()}/{os.urandom(8).hex()}")
    listener.listen()

    def answer_all() -> None:
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as caller:
                caller.sendall(json.dumps({"hanging": hanging()}).encode())

    threading.Thread(target=answer_all, name="uniserver-health", daemon=True).start()


def services() -> dict[int, str]:
    """Return the socket of each service in this container or machine, by process id."""
    table = Path("/proc/net/unix").read_text(errors="replace")
    found = re.findall(rf" @({_prefix()}/(\d+)/[0-9a-f]+)$", table, re.MULTILINE)
    return {int(pid): f"\0{name}" for name, pid in found}


def query(address: str, timeout: float) -> list[str]:
    """Return the loops that hang. Raise OSError or ValueError without an answer."""
    with socket.socket(socket.AF_UNIX) as line:
        line.settimeout(timeout)
        line.connect(address)
        with line.makefile() as answer:
            return list(json.load(answer)["hanging"])


def _prefix() -> str:
    # Containers on the host's network share their sockets, but not their process ids.
    return f"{NAME}/{Path('/proc/self/ns/pid').stat().st_ino}"
