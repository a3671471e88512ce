"""A PDU and a BMC on loopback, with as much protocol as Debian's fence agents use."""

import json
import socketserver
import ssl
import subprocess
import threading
from http import HTTPStatus, server

APC, EATON = "fence_apc_snmp", "fence_eaton_snmp"

_INTEGER, _OID, _SEQUENCE, _NO_INSTANCE = 0x02, 0x06, 0x30, 0x81
_GET_NEXT, _RESPONSE, _SET = 0xA1, 0xA2, 0xA3
_MODEL = "1.3.6.1.2.1.1.2.0"
# The model, the tables for reading and for switching, the first outlet's row in them,
# and the value for off. On is 1.
_MODELS = {
    APC: (
        "1.3.6.1.4.1.318.1.3.4.5",
        "1.3.6.1.4.1.318.1.1.12.3.5.1.1.4",
        "1.3.6.1.4.1.318.1.1.12.3.3.1.1.4",
        1,
        2,
    ),
    EATON: (
        "1.3.6.1.4.1.534.6.6.6",
        "1.3.6.1.4.1.534.6.6.6.1.2.2.1.3",
        "1.3.6.1.4.1.534.6.6.6.1.2.2.1.3",
        0,
        0,
    ),
}


class _Switches:
    """Use it as a context manager."""

    def __init__(self, names, listener):
        self.power = dict.fromkeys(names, True)
        #: Each outlet or system that has been switched, and whether on.
        self.switched = []
        #: Those that accept a command, and stay as they are.
        self.stuck = set()
        #: Called after each change.
        self.on_change = lambda: None
        self._listener, self.port = listener, listener.server_address[1]

    def __enter__(self):
        serve = self._listener.serve_forever
        threading.Thread(target=serve, args=[0.05], daemon=True).start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown()
        self._listener.server_close()

    @property
    def off(self):
        return {name for name, on in self.power.items() if not on}

    def _switch(self, name, on):
        if name not in self.stuck:
            self.power[name] = on
            self.switched.append((name, on))
            self.on_change()


class Pdu(_Switches):
    """Speaks SNMP 2c, and has the outlets 1 to 24."""

    def __init__(self, agent=APC):
        def handle(request, client, _):
            request[1].sendto(self._answer(request[0]), client)

        super().__init__(range(1, 25), socketserver.UDPServer(("127.0.0.1", 0), handle))
        self.agent = agent
        self._model, reading, switching, first, self._off = _MODELS[agent]
        self._readings, self._controls = (
            {_oid(f"{table}.{each - 1 + first}"): each for each in self.power}
            for table in (reading, switching)
        )

    def section(self, name, plug, **more):
        settings = {"snmp_version": "2c", "power_wait": 0, "power_timeout": 1, **more}
        return section(
            name, self.agent, ip="127.0.0.1", ipport=self.port, plug=plug, **settings
        )

    def _answer(self, packet):
        ((_, message),) = _decode(packet)
        version, community, (verb, body) = _decode(message)
        request, _, _, (_, bindings) = _decode(body)
        ((_, binding),) = _decode(bindings)
        (_, oid), value = _decode(binding)
        if verb == _GET_NEXT:
            # The agents walk only the model, which has nothing below it.
            oid = min(self._readings)
        binding = _encode(_SEQUENCE, (_OID, oid), self._value(verb, oid, value))
        zero = _INTEGER, b"\0"
        answer = _encode(_RESPONSE, request, zero, zero, _encode(_SEQUENCE, binding))
        return _bytes(*_encode(_SEQUENCE, version, community, answer))

    def _value(self, verb, oid, given):
        if verb == _SET and oid in self._controls:
            self._switch(self._controls[oid], given[1] == b"\1")
            return given
        if oid in self._readings:
            on = self.power[self._readings[oid]]
            return _INTEGER, bytes([1 if on else self._off])
        return (_OID, _oid(self._model)) if oid == _oid(_MODEL) else (_NO_INSTANCE, b"")


class Bmc(_Switches):
    """Speaks Redfish, and has the systems "1" and "2"."""

    def __init__(self, directory):
        bmc = self

        class Handler(server.BaseHTTPRequestHandler):
            def do_GET(self):
                on = bmc.power.get(self.path.rpartition("/")[2])
                if on is None:
                    return self.answer(HTTPStatus.NOT_FOUND)
                reset = {"#ComputerSystem.Reset": {"target": f"{self.path}/Reset"}}
                state = "On" if on else "Off"
                return self.answer(HTTPStatus.OK, PowerState=state, Actions=reset)

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                bmc._switch(self.path.split("/")[-2], body["ResetType"] == "On")
                self.answer(HTTPStatus.OK)

            def answer(self, status, **fields):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(fields).encode())

            def log_message(self, *_):
                pass

        listener = server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        listener.socket = _tls(directory).wrap_socket(listener.socket, server_side=True)
        super().__init__("12", listener)

    def section(self, name, system="1", **more):
        return section(
            name,
            "fence_redfish",
            ip="127.0.0.1",
            ipport=self.port,
            systems_uri=f"/redfish/v1/Systems/{system}",
            **{"username": "fence", "password": "hunter2", "ssl_insecure": 1, **more},
        )


def section(name, agent, **settings):
    lines = (f"{key} = {value}\n" for key, value in settings.items())
    return f"[{name}]\nagent = {agent}\n{''.join(lines)}"


def _tls(directory):
    pem = directory / "bmc.pem"
    command = "openssl req -x509 -nodes -subj /CN=bmc -newkey ec -pkeyopt"
    where = ["ec_paramgen_curve:P-256", "-keyout", pem, "-out", pem]
    subprocess.run([*command.split(), *where], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    return tls


def _decode(data):
    """Return the tag and content of each BER value."""
    values = []
    while data:
        size, start = data[1], 2
        if size & 0x80:
            start += size & 0x7F
            size = int.from_bytes(data[2:start], "big")
        values.append((data[0], data[start : start + size]))
        data = data[start + size :]
    return values


def _encode(tag, *values):
    return tag, b"".join(_bytes(*each) for each in values)


def _bytes(tag, content):
    """No message of ours is so long that its length needs a second byte."""
    return bytes([tag, len(content)]) + content


def _oid(dotted):
    first, second, *rest = map(int, dotted.split("."))
    data = [40 * first + second]
    for number in rest:
        data += [0x80 | number >> 7] * (number > 0x7F) + [number & 0x7F]
    return bytes(data)
