"""As much of Keystone's API as logging in needs."""

import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

# oslo.config and the shell both give some of these characters a meaning.
PASSWORD = "pa$word & *more"


class Keystone(HTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/identity"

    def answer(self, method: str, path: str, body: Any) -> tuple[int, Any]:
        if (method, path) == ("GET", "/identity"):
            link = {"rel": "self", "href": f"{self.url}/v3/"}
            version = {"id": "v3.14", "status": "stable", "links": [link]}
            return 300, {"versions": {"values": [version]}}
        if (method, path) == ("POST", "/identity/v3/auth/tokens"):
            return self._log_in(body["auth"]["identity"])
        return 404, {}

    def _log_in(self, identity: Any) -> tuple[int, Any]:
        user = identity["password"]["user"]
        valid = (user["name"], user["password"]) == ("uniserver", PASSWORD)
        token = {"user": {"id": "u1"}, "expires_at": "2999-01-01T00:00:00Z"}
        return (201, {"token": token}) if valid else (401, {})


class _Handler(BaseHTTPRequestHandler):
    server: Keystone

    def _serve(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, answer = self.server.answer(
            self.command, self.path, json.loads(body or "null")
        )
        self.send_response(status)
        self.send_header("X-Subject-Token", "token")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST = _serve
