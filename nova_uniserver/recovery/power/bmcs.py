"""Polls the BMCs behind the hosts' fence_redfish devices, and keeps out of fences."""

import collections
import math
import os
import ssl
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures

from nova_uniserver import clock, programs
from nova_uniserver.conf.bmc import RedfishSettings
from nova_uniserver.policy.power.meters import Sample
from nova_uniserver.recovery.fencing.devices import Device, Devices
from nova_uniserver.recovery.fencing.targets import unquoted
from nova_uniserver.sources.base import SourceError
from nova_uniserver.sources.bmc import redfish_sensors
from nova_uniserver.sources.bmc.log import Refused

_AT_ONCE, _TIMEOUT = 16, 30.0
# Seconds. A BMC locks an account after a few refusals, and the fence needs it.
_AFTER_REFUSAL = 3600.0
_TRUE = ("1", "yes", "on", "true")


class BmcPoller:
    def __init__(self, devices: Devices, may_read: Callable[[str], bool]) -> None:
        """Take a check that is made just before each host is read."""
        self._devices, self._may_read = devices, may_read
        self._tried: dict[str, float] = {}
        self._failing = set[str]()
        self._barred: dict[object, float] = {}

    def poll(
        self, hosts: Iterable[str], seconds: float
    ) -> dict[str, Sample | SourceError]:
        """Return the answers of the hosts whose turn has come within these seconds.

        Those that failed last time come last, so that they cannot crowd out the others.
        """
        deadline, found = clock.monotonic() + seconds, dict[str, Sample | SourceError]()
        queues = collections.defaultdict[object, list[tuple[str, Device]]](list)
        for host in sorted(hosts, key=self._turn):
            switches = self._devices.switches(host)
            for device in [e for e in switches if "fence_redfish" in e.agent.names][:1]:
                queues[device.endpoint].append((host, device))

        def read(queue: Sequence[tuple[str, Device]]) -> None:
            # One enclosure may serve many hosts. It gets one request at a time.
            for host, device in queue:
                barred = self._barred.get(device.endpoint, -math.inf)
                if barred <= clock.monotonic() < deadline and self._may_read(host):
                    found[host] = self._read(host, device)

        with futures.ThreadPoolExecutor(_AT_ONCE, "uniserver-bmc") as pool:
            list(pool.map(read, queues.values()))
        return found

    def _turn(self, host: str) -> tuple[bool, float]:
        return host in self._failing, self._tried.get(host, -math.inf)

    def _read(self, host: str, device: Device) -> Sample | SourceError:
        self._tried[host] = clock.monotonic()
        try:
            sample = redfish_sensors.read(settings_of(device), _TIMEOUT)
        except SourceError as error:
            self._failing.add(host)
            if isinstance(error, Refused):
                self._barred[device.endpoint] = clock.monotonic() + _AFTER_REFUSAL
            return error
        self._failing.discard(host)
        return sample


def settings_of(device: Device) -> RedfishSettings:
    """Return the address, login and TLS settings that fence_redfish would use."""
    given = {name: unquoted(value) for name, value in device.settings.items()}
    address = given.get("ip", "")
    if "port_as_ip" in given:
        address = given.get("plug", address)
    if address.count(":") > 1:
        address = f"[{address.strip('[]')}]"
    if not address.rpartition("]")[2].count(":"):
        address += f":{given.get('ipport') or 443}"
    # The agent trusts the system's authorities, unless its environment names others.
    bundle = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    trusted = bundle or ssl.get_default_verify_paths().cafile or True
    return RedfishSettings(
        f"https://{address}/{given['systems_uri'].lstrip('/')}",
        given.get("username", ""),
        _password(given.get("password_script"), given.get("password", "")),
        given.get("ssl_insecure", "").lower() not in _TRUE and trusted,
        login_place="the file of fence devices",
        tls_place="the certificate, or ssl_insecure in the file of fence devices",
    )


def _password(script: str | None, password: str) -> str:
    if not script:
        return password
    # The agent runs it with a shell too.
    done = programs.run(["/bin/sh", "-c", script], _TIMEOUT)
    if not (done and done.stdout.strip()):
        raise SourceError("password_script gives no password")
    return done.stdout.rstrip()
