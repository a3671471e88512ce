"""Probes a host directly for a sign of life, without the queue.

probe_command can list the guests, but needs access to libvirt. The ports need none:
libvirt and SSH both answer before they ask for a login.
"""

import errno
import os
import socket
import struct
import subprocess
import threading
from collections.abc import Sequence
from concurrent import futures

from nova_uniserver import programs
from nova_uniserver.conf.fencing import PLAIN_NAME, FencingSettings
from nova_uniserver.policy.recovery import probes
from nova_uniserver.policy.recovery.probes import COMMAND, SECOND, Replies, Reply

_SSH = 22
_AT_ONCE = 128
# Shared by all probes of many hosts, so that they leave file descriptors for the fence.
_SOCKETS = threading.BoundedSemaphore(2 * _AT_ONCE)
# This machine has sent nothing, so these errors say nothing about the host.
_OWN_ERRORS = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
# libvirt's call that lists the ways to log in: the length, the program and its version,
# the procedure, "call", a serial number and "OK".
_AUTH_LIST = struct.pack(">7I", 28, 0x20008086, 1, 66, 0, 0, 0)


def guests(host: str, settings: FencingSettings) -> set[str] | None:
    """Return the servers that run there, or None if probe_command cannot tell."""
    done = _run_command(host, settings) if _can_probe(host, settings) else None
    return set(done.stdout.split()) if done and done.returncode == 0 else None


def responds(host: str, settings: FencingSettings) -> bool:
    """Return whether the host gives any sign of life."""
    return probes.responds(replies([host], settings)[0])


def responsive(
    hosts: Sequence[str], witnesses: Sequence[Replies], settings: FencingSettings
) -> list[str]:
    """Return those of many hosts that respond, on a port on which a witness does."""
    ports = list(map(str, settings.probe_ports))
    usual = [p for p in ports if any(probes.responds({p: w[p]}) for w in witnesses)]
    channel = [*usual, *ports, COMMAND][0]

    def reply(host: str) -> Replies:
        with _SOCKETS:
            return {channel: _reply(host, channel, settings)}

    with futures.ThreadPoolExecutor(_AT_ONCE) as pool:
        found = pool.map(reply, hosts)
    return [
        host for host, each in zip(hosts, found, strict=True) if probes.responds(each)
    ]


def replies(hosts: Sequence[str], settings: FencingSettings) -> list[Replies]:
    """Probe these hosts at once, each on all channels."""
    channels = [COMMAND, *map(str, settings.probe_ports)]
    if settings.second_address:
        channels += [f"{SECOND}{port}" for port in settings.probe_ports]
    with futures.ThreadPoolExecutor(len(hosts) * len(channels)) as pool:
        pending = [
            {each: pool.submit(_reply, host, each, settings) for each in channels}
            for host in hosts
        ]
    return [{each: job.result() for each, job in jobs.items()} for jobs in pending]


def _can_probe(host: str, settings: FencingSettings) -> bool:
    return bool(settings.probe_command and PLAIN_NAME.fullmatch(host))


def _reply(host: str, channel: str, settings: FencingSettings) -> Reply:
    if not _can_probe(host, settings):
        return Reply.UNRESOLVED
    if channel.startswith(SECOND) and settings.second_address:
        short = host.partition(".")[0]
        host = settings.second_address.replace("{host}", host).replace("{short}", short)
    if channel != COMMAND:
        return _connect(host, int(channel.removeprefix(SECOND)), settings.probe_timeout)
    done = _run_command(host, settings)
    if done is None:
        return Reply.HANG
    if done.returncode == 0:
        return Reply.ANSWER
    refused = os.strerror(errno.ECONNREFUSED) in done.stderr
    return Reply.REFUSAL if refused else Reply.NONE


def _run_command(
    host: str, settings: FencingSettings
) -> subprocess.CompletedProcess[str] | None:
    """Run probe_command for the host, and return None if it hangs."""
    command = [word.replace("{host}", host) for word in settings.probe_command]
    try:
        return programs.run(command, settings.probe_timeout)
    except FileNotFoundError:
        # The default command is optional, since the ports need no program.
        return subprocess.CompletedProcess(command, 127, "", "")


def _connect(host: str, port: int, timeout: float) -> Reply:
    try:
        connection = socket.create_connection((host, port), timeout, all_errors=True)
    except ExceptionGroup as errors:
        if errors.subgroup(_is_own_error):
            raise
        refused = errors.subgroup(ConnectionRefusedError)
        return Reply.REFUSAL if refused else Reply.NONE
    except (OSError, UnicodeError) as error:
        if _is_own_error(error):
            raise
        return Reply.UNRESOLVED
    with connection:
        try:
            # SSH speaks first, and would log anything else as an attack.
            if port != _SSH:
                connection.sendall(_AUTH_LIST)
            # Closing the connection, as TLS does, takes a running program too.
            connection.recv(1)
        except ConnectionError:
            return Reply.ANSWER
        except OSError:
            return Reply.HANG
    return Reply.ANSWER


def _is_own_error(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno in _OWN_ERRORS
