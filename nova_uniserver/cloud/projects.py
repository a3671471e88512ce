"""Finds out whether a project exists."""

import contextlib
import uuid
from http import HTTPStatus
from typing import Any
from urllib import parse

from keystoneauth1 import exceptions

from nova_uniserver.cloud.api import Api, endpoint_filter, reaching
from nova_uniserver.conf.auth import Access
from nova_uniserver.exception import Unreachable


def exists(compute: Api, project: str) -> bool:
    """Return whether the project has a server, or else Keystone shows it to us."""
    forms = [project]
    with contextlib.suppress(ValueError):
        forms.append(str(uuid.UUID(project)))
    for form in forms:
        query = parse.urlencode({"all_tenants": 1, "project_id": form, "limit": 1})
        if compute.call("GET", f"/servers?{query}")["servers"]:
            return True
    return any(_keystone(compute.access, f"/projects/{parse.quote(f)}") for f in forms)


def named(access: Access, name: str) -> list[str]:
    """Return the IDs of the projects that have this name."""
    answer = _keystone(access, f"/projects?{parse.urlencode({'name': name})}")
    return [each["id"] for each in answer.get("projects", ())]


def _keystone(access: Access, path: str) -> dict[str, Any]:
    """Return Keystone's answer, or nothing if it has none or will not give it."""
    with reaching("Keystone"), contextlib.suppress(exceptions.EndpointNotFound):
        wanted = endpoint_filter(access, "identity") | {"version": (3, 0)}
        response = access.session.get(path, endpoint_filter=wanted, raise_exc=False)
        if response.status_code >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise Unreachable(f"Keystone: HTTP {response.status_code}")
        if response.ok:
            return dict(response.json())
    return {}
