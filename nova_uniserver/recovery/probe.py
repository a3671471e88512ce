"""Asks a host's hypervisor directly, without the queue."""

import re
from collections.abc import Sequence
from concurrent import futures

from nova_uniserver import programs
from nova_uniserver.conf.fencing import FencingSettings

# A host picks its own name, which must not become an option or part of a URL.
_PLAIN = re.compile(r"\w[\w.-]*")


def guests(host: str, settings: FencingSettings) -> set[str] | None:
    """The servers that run there. None if it gives no answer, or cannot be asked."""
    if not settings.probe_command or not _PLAIN.fullmatch(host):
        return None
    command = [word.replace("{host}", host) for word in settings.probe_command]
    try:
        done = programs.run(command, settings.probe_timeout)
    except FileNotFoundError:
        # Only where no device can fence, or the start would have been refused.
        return None
    return set(done.stdout.split()) if done and done.returncode == 0 else None


def answers(hosts: Sequence[str], settings: FencingSettings) -> list[bool]:
    with futures.ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(lambda host: guests(host, settings) is not None, hosts))
