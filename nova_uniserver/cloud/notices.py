"""Writes notices into servers' metadata, and finds the server of a notification."""

import secrets
from http import HTTPStatus

from nova_uniserver.cloud.api import suppress_refusal
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.server import Server
from nova_uniserver.policy.notices import KEY, Notice

_PATH = "/servers/{}/metadata/" + KEY


def new_id() -> str:
    return secrets.token_hex(6)


def write(api: ComputeApi, server: str, notice: Notice) -> None:
    """Write the notice, or raise Refused, as Nova does if the quota is full."""
    api.call("PUT", _PATH.format(server), {"meta": {KEY: notice.text}})


def remove(api: ComputeApi, server: str) -> None:
    """Remove the server's notice, if it has one and its state allows that."""
    with suppress_refusal(HTTPStatus.NOT_FOUND, HTTPStatus.CONFLICT):
        api.call("DELETE", _PATH.format(server))


def server_even_if_deleted(api: ComputeApi, server: str) -> Server | None:
    query = {"uuid": server, "deleted": "true"}
    return api.server(server) or next(
        (s for s in api.servers(query) if s.id == server), None
    )
