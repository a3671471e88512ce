"""A Redfish service on loopback, with real TLS, for the tests of the meters."""

import base64
import contextlib
import http.server
import json
import ssl
import subprocess
import threading

PASSWORD = "hidden word"


def link(path):
    return {"@odata.id": path}


class RedfishServer:
    def __init__(self, port, pem):
        self.port, self.pem = port, pem
        #: By path. A string is a redirect.
        self.pages = {}
        self.requests = []

    def system(self, name, watts=200, inlet=22, state="On"):
        """Serve a system whose chassis has the older resources."""
        chassis = f"/{name}/chassis"
        self.pages |= {
            f"/{name}": {"PowerState": state, "Links": {"Chassis": [link(chassis)]}},
            chassis: {"Power": link(f"/{name}/p"), "Thermal": link(f"/{name}/t")},
            f"/{name}/p": {"PowerControl": [{"PowerConsumedWatts": watts}]},
            f"/{name}/t": {
                "Temperatures": [{"Name": "Inlet", "ReadingCelsius": inlet}]
            },
        }

    def section(self, host, **changes):
        """Return a host's section in the file of fence devices."""
        settings = {
            "agent": "fence_redfish",
            "ip": "127.0.0.1",
            "ipport": self.port,
            "login": "admin",
            "passwd": f'"{PASSWORD}"',
            "ssl_insecure": 1,
            "systems_uri": f"/{host}",
        } | changes
        lines = (f"{k} = {v}\n" for k, v in settings.items() if v is not None)
        return f"[{host} bmc]\n{''.join(lines)}"


@contextlib.contextmanager
def serving(folder):
    pem = folder / "bmc.pem"
    command = (
        "openssl req -x509 -nodes -subj /CN=bmc -addext subjectAltName=IP:127.0.0.1 "
        f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -keyout {pem} -out {pem}"
    )
    subprocess.run(command.split(), check=True, capture_output=True)
    login = "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            bmc.requests.append(self.path)
            page = bmc.pages.get(self.path)
            status = 308 if isinstance(page, str) else 404 if page is None else 200
            admitted = self.headers["Authorization"] == login
            self.send_response(status if admitted else 401)
            if isinstance(page, str):
                self.send_header("Location", page)
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(json.dumps(page).encode())

        def log_message(self, *_):
            pass

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True)
        bmc = RedfishServer(server.server_port, pem)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield bmc
        finally:
            server.shutdown()
