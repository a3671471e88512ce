"""The embedded cloud's API endpoints, with stand-ins for Keystone and Glance.

No socket is opened: wsgi-intercept hands requests straight to each application.
"""

import contextlib
import functools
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


class Endpoints:
    @contextlib.contextmanager
    def serving(self, compute: App, placement: App, images: Any) -> Iterator[None]:
        """Serve these two APIs, and Glance's over the images of Nova's fixture."""
        image = webob.dec.wsgify(functools.partial(_glance, images))
        apps = {
            KEYSTONE: webob.dec.wsgify(self._issue_token),
            ENDPOINTS["compute"]: self._authenticated("compute", compute),
            ENDPOINTS["placement"]: self._authenticated("placement", placement),
            ENDPOINTS["image"]: self._authenticated("image", image),
        }
        with contextlib.ExitStack() as stack:
            for url, app in apps.items():
                route = interceptor.RequestsInterceptor(lambda app=app: app, url=url)
                route.prefix = route.script_name = ""
                stack.enter_context(route)
            yield

    def _issue_token(self, request: Any) -> Any:
        auth = request.json["auth"]
        user = auth["identity"]["password"]["user"]["id"]
        project = auth["scope"]["project"]["id"]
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

    def _authenticated(self, service: str, app: App) -> App:
        def authenticate(request: Any) -> Any:
            user, project = request.headers["X-Auth-Token"].split(":")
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

        wrapped: App = webob.dec.wsgify(authenticate)
        return wrapped


def _glance(images: dict[str, Any], request: Any) -> Any:
    """Answer those calls of Glance's API that our services make."""
    image = request.path.removeprefix("/v2/images").strip("/")
    if not image:
        filters = {k: v for k, v in request.params.items() if k != "limit"}
        views = map(_view, list(images.values()))
        found = [each for each in views if filters.items() <= each.items()]
        return webob.Response(json={"images": found})
    if image not in images:
        return webob.exc.HTTPNotFound()
    if request.method == "DELETE":
        images.pop(image, None)
        return webob.exc.HTTPNoContent()
    return webob.Response(json=_view(images[image]))


def _view(image: dict[str, Any]) -> dict[str, Any]:
    """Return an image as Glance shows it. The fixture has its owner as a property."""
    fields = {key: image.get(key) for key in ("id", "name", "status")}
    protected = bool(image.get("protected"))
    return {**image.get("properties", {}), **fields, "protected": protected}
