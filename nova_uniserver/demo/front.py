"""The embedded cloud's front doors, and a stand-in for Keystone.

No socket is opened: wsgi-intercept hands requests straight to each application.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import webob
import webob.dec
import webob.exc
from keystoneauth1 import session
from keystoneauth1.identity import v3
from wsgi_intercept import interceptor

KEYSTONE = "http://keystone.invalid:80/v3"
ENDPOINTS = {
    "compute": "http://compute.invalid:80/v2.1",
    "placement": "http://placement.invalid:80",
    "image": "http://image.invalid:80",
}
#: The user of our services. All users but these three are plain members.
SERVICE_USER, ADMIN, NOVA = "uniserver", "admin", "nova"

_PUBLIC = {"interface": "public", "region": "RegionOne"}

App = Callable[..., Any]


def login(user: str, project: str | None = None) -> session.Session:
    return session.Session(
        v3.Password(KEYSTONE, user_id=user, password="none", project_id=project or user)
    )


class Front:
    def __init__(self) -> None:
        #: Those that answer our services with 503. Without Keystone, all do.
        self.down: set[str] = set()
        #: The user, service, method and path of each request.
        self.requests: list[tuple[str, str, str, str]] = []
        #: Cleared, it holds back every RPC message, as a broker that is away does.
        self.queue_up = threading.Event()
        self.queue_up.set()

    @contextlib.contextmanager
    def serving(self, compute: App, placement: App, image: App) -> Iterator[None]:
        doors = {
            KEYSTONE: webob.dec.wsgify(self._issue_token),
            ENDPOINTS["compute"]: self._door("compute", compute),
            ENDPOINTS["placement"]: self._door("placement", placement),
            ENDPOINTS["image"]: self._door("image", image),
        }
        with contextlib.ExitStack() as stack:
            for url, app in doors.items():
                door = interceptor.RequestsInterceptor(lambda app=app: app, url=url)
                door.prefix = door.script_name = ""
                stack.enter_context(door)
            yield

    def _issue_token(self, request: Any) -> Any:
        auth = request.json["auth"]
        user = auth["identity"]["password"]["user"]["id"]
        project = auth["scope"]["project"]["id"]
        if user == SERVICE_USER and "keystone" in self.down:
            return webob.exc.HTTPServiceUnavailable()
        catalog = [
            {"type": service, "endpoints": [{**_PUBLIC, "url": url}]}
            for service, url in ENDPOINTS.items()
        ]
        token = {
            "methods": ["password"],
            "expires_at": "9999-01-01T00:00:00Z",
            "user": {"id": user},
            "project": {"id": project},
            "roles": [{"name": "service" if user == NOVA else "member"}],
            "catalog": catalog,
        }
        response = webob.Response(status=201, json={"token": token})
        response.headers["X-Subject-Token"] = f"{user}:{project}"
        return response

    def _door(self, service: str, app: App) -> App:
        def admit(request: Any) -> Any:
            user, project = request.headers["X-Auth-Token"].split(":")
            self.requests.append((user, service, request.method, request.path))
            if user == SERVICE_USER and self.down & {service, "keystone"}:
                return webob.exc.HTTPServiceUnavailable()
            admin = "admin,service," if user in (SERVICE_USER, ADMIN, NOVA) else ""
            request.headers.update(
                {
                    "X-Identity-Status": "Confirmed",
                    "X-User-Id": user,
                    "X-Project-Id": project,
                    "X-Roles": f"{admin}member,reader",
                }
            )
            return app

        door: App = webob.dec.wsgify(admit)
        return door
