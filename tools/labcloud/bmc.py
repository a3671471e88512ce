"""A Redfish BMC for each host, with as much of the protocol as a fence agent uses.

It runs on the control node, and reaches each host through its power switch alone.
"""

import base64
import json
import ssl
import subprocess
import threading
import time
from http import HTTPStatus, server
from typing import Any

from tools.labcloud import node
from tools.labcloud.plan import CONTROL, HOME, Plan

USER, SYSTEM = "fence", "/redfish/v1/Systems/1"
CERTIFICATE = HOME / CONTROL / "bmc.pem"
_RESET = f"{SYSTEM}/Actions/ComputerSystem.Reset"
_FIRST_PORT = 8001


class Bmc:
    def __init__(self, plan: Plan, host: str) -> None:
        self.host, self.port = host, _FIRST_PORT + plan.hosts.index(host)
        self.password = plan.secret(f"bmc {host}")
        #: While the first exists it never answers. With the second it only pretends.
        self.dead, self.lying = HOME / host / "bmc-dead", HOME / host / "bmc-lying"
        #: A line with the time for each time that it has cut the power.
        self.log = HOME / host / "bmc.log"
        self._pretends = False

    def power(self) -> str:
        pretends = self._pretends and self.lying.exists()
        return "On" if node.has_power(self.host) and not pretends else "Off"

    def force_off(self) -> None:
        self._pretends = self.lying.exists()
        if not self._pretends:
            # The cable goes first, so that nothing says goodbye.
            subprocess.run(["ip", "link", "delete", self.host], check=False)
            with self.log.open("a") as log:
                print(time.time(), file=log)
            node.cut_power(self.host)


class _Handler(server.BaseHTTPRequestHandler):
    bmc: Bmc

    def do_GET(self) -> None:
        if self._admitted(SYSTEM):
            actions = {"#ComputerSystem.Reset": {"target": _RESET}}
            self._answer(HTTPStatus.OK, PowerState=self.bmc.power(), Actions=actions)

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if not self._admitted(_RESET):
            return
        if json.loads(body) == {"ResetType": "ForceOff"}:
            self.bmc.force_off()
            self._answer(HTTPStatus.OK)
        else:
            self._answer(HTTPStatus.BAD_REQUEST)

    def _admitted(self, path: str) -> bool:
        login = base64.b64encode(f"{USER}:{self.bmc.password}".encode()).decode()
        if self.bmc.dead.exists():
            # Until the caller gives up.
            self.rfile.read()
        elif self.headers["Authorization"] != f"Basic {login}":
            self._answer(HTTPStatus.UNAUTHORIZED)
        elif self.path != path:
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
