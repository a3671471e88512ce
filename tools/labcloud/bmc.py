"""A Redfish BMC for each host, with as much of the protocol as we use.

It runs on the control node, and reaches each host through its power switch alone.
"""

import base64
import json
import ssl
import subprocess
import threading
import time
from http import HTTPStatus, server
from pathlib import Path
from typing import Any

from tools.labcloud import node, switches
from tools.labcloud.plan import CONTROL, HOME, Plan

USER, SYSTEM = "fence", "/redfish/v1/Systems/1"
CERTIFICATE = HOME / CONTROL / "bmc.pem"
_RESET = f"{SYSTEM}/Actions/ComputerSystem.Reset"
_CHASSIS = "/redfish/v1/Chassis/1"
_POWER, _THERMAL = f"{_CHASSIS}/Power", f"{_CHASSIS}/Thermal"
_FIRST_PORT = 8001
_WATTS_ON, _WATTS_OFF, _CELSIUS = 180, 10, 22.0


class Bmc:
    def __init__(self, plan: Plan, host: str) -> None:
        self.host, self.port = host, _FIRST_PORT + plan.hosts.index(host)
        self.password = plan.secret(f"bmc {host}")
        #: While the first exists it never answers. With the second it only pretends.
        self.dead, self.lying = HOME / host / "bmc-dead", HOME / host / "bmc-lying"
        #: While it exists the host has power, although it runs nothing.
        self.rebooting = HOME / host / "bmc-rebooting"
        #: It has been switched on, and firmware.py has yet to boot it.
        self.starting = HOME / host / "bmc-starting"
        #: If it exists, it holds the inlet's degrees Celsius.
        self.inlet = HOME / host / "bmc-inlet"
        self._wakes = HOME / host / "bmc-wakes.log"
        self._shutdowns = HOME / host / "shutdowns.log"
        self._cuts, self._readings = (
            HOME / host / "bmc.log",
            HOME / host / "bmc-reads.log",
        )
        self._ports = [each.port(host) for each in switches.of(plan)]
        self._pretends = False

    def cuts(self) -> list[float]:
        """Return the times at which it was told to cut the power, and did."""
        return times(self._cuts)

    def readings(self) -> list[float]:
        """Return the times at which it was asked for the power."""
        return times(self._readings)

    def wakes(self) -> list[float]:
        """Return the times at which it switched the host on."""
        return times(self._wakes)

    def shutdowns(self) -> list[float]:
        """Return the times at which the host began to shut itself down."""
        return times(self._shutdowns)

    def note_shutdown(self) -> None:
        note_time(self._shutdowns)

    def power(self) -> str:
        note_time(self._readings)
        pretends = self._pretends and self.lying.exists()
        return "On" if self._is_on() and not pretends else "Off"

    def watts(self) -> int:
        return _WATTS_ON if self._is_on() else _WATTS_OFF

    def celsius(self) -> float:
        return float(self.inlet.read_text()) if self.inlet.exists() else _CELSIUS

    def switch_on(self) -> None:
        self._pretends = False
        if not self._is_on():
            note_time(self._wakes)
            self.starting.touch()

    def force_off(self) -> None:
        self._pretends = self.lying.exists()
        if not self._pretends:
            self.rebooting.unlink(missing_ok=True)
            self.starting.unlink(missing_ok=True)
            # The cables go first, so that nothing says goodbye.
            for port in self._ports:
                subprocess.run(["ip", "link", "delete", port], check=False)
            note_time(self._cuts)
            node.cut_power(self.host)

    def _is_on(self) -> bool:
        booting = self.starting.exists() or self.rebooting.exists()
        return booting or node.has_power(self.host)


def note_time(log: Path) -> None:
    with log.open("a") as file:
        file.write(f"{time.time()}\n")


def times(log: Path) -> list[float]:
    return [float(each) for each in log.read_text().split()] if log.exists() else []


def _link(path: str) -> dict[str, str]:
    return {"@odata.id": path}


class _Handler(server.BaseHTTPRequestHandler):
    bmc: Bmc

    def do_GET(self) -> None:
        if not self._admitted(SYSTEM, _CHASSIS, _POWER, _THERMAL):
            return
        if self.path == SYSTEM:
            self._answer(
                HTTPStatus.OK,
                PowerState=self.bmc.power(),
                Actions={"#ComputerSystem.Reset": {"target": _RESET}},
                Links={"Chassis": [_link(_CHASSIS)]},
            )
        elif self.path == _CHASSIS:
            self._answer(HTTPStatus.OK, Power=_link(_POWER), Thermal=_link(_THERMAL))
        elif self.path == _POWER:
            control = {"PowerConsumedWatts": self.bmc.watts()}
            self._answer(HTTPStatus.OK, PowerControl=[control])
        else:
            sensor = {"Name": "Inlet Temp", "ReadingCelsius": self.bmc.celsius()}
            self._answer(HTTPStatus.OK, Temperatures=[sensor])

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self._admitted(_RESET):
            return
        if json.loads(body) == {"ResetType": "ForceOff"}:
            self.bmc.force_off()
            self._answer(HTTPStatus.OK)
        elif json.loads(body) == {"ResetType": "On"}:
            self.bmc.switch_on()
            self._answer(HTTPStatus.OK)
        else:
            self._answer(HTTPStatus.BAD_REQUEST)

    def _admitted(self, *paths: str) -> bool:
        login = base64.b64encode(f"{USER}:{self.bmc.password}".encode()).decode()
        if self.bmc.dead.exists():
            # Until the caller gives up.
            self.rfile.read()
        elif self.headers["Authorization"] != f"Basic {login}":
            self._answer(HTTPStatus.UNAUTHORIZED)
        elif self.path not in paths:
            self._answer(HTTPStatus.NOT_FOUND)
        else:
            return True
        return False

    def _answer(self, status: HTTPStatus, **fields: Any) -> None:
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(fields).encode())


def devices(plan: Plan) -> str:
    """Return the text of the recovery service's devices_file."""
    shared = (
        f"[* bmc]\nagent = fence_redfish\nip = 127.0.0.1\nusername = {USER}\n"
        f"systems_uri = {SYSTEM}\nssl_insecure = 1\n"
    )
    bmcs = (Bmc(plan, host) for host in plan.hosts)
    return shared + "".join(
        f"[{b.host} bmc]\nipport = {b.port}\npassword = {b.password}\n" for b in bmcs
    )


def main() -> None:
    plan = Plan.load()
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(CERTIFICATE)
    for host in plan.hosts:
        bmc = Bmc(plan, host)
        handler = type("Handler", (_Handler,), {"bmc": bmc})
        listener = server.ThreadingHTTPServer(("127.0.0.1", bmc.port), handler)
        listener.socket = tls.wrap_socket(listener.socket, server_side=True)
        threading.Thread(target=listener.serve_forever).start()


if __name__ == "__main__":
    main()
