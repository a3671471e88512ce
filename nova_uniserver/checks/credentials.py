"""Checks the controllers' login, and the service token that Nova sends with it."""

from collections.abc import Iterator
from typing import Any

from keystoneauth1 import exceptions, loading
from oslo_config import cfg
from oslo_upgradecheck.upgradecheck import Result

from nova_uniserver.checks.node import (
    Node,
    failure,
    success,
    warning,
)
from nova_uniserver.cloud import marks
from nova_uniserver.cloud.placement import PlacementApi
from nova_uniserver.conf.auth import DEFAULT_TIMEOUT
from nova_uniserver.exception import Refused, Unreachable

_GROUP = "service_user"
_LOGIN = f"Give [{_GROUP}] the login of Nova's user, with the service role"


def check_login(node: Node) -> Iterator[Result]:
    if not node.controls:
        yield success("A compute host needs none")
        return
    compute = node.compute
    placement = PlacementApi(compute.access)
    try:
        ours = node.marks.user
        placement.traits(marks.PREFIX)
        placement.find([("name", node.options.host)])
        compute.call("GET", "/servers?all_tenants=1&limit=1")
        compute.services()
        placement.uses_anything(marks.HOLD_PROJECT)
    except (Refused, Unreachable) as error:
        yield failure(
            str(error),
            "Give [uniserver_auth] the password of a user with the admin role, and "
            "check its auth_url, region_name and interface",
        )
        return
    if ours and ours != compute.user():
        yield failure(
            f"The recovery service is the user {ours}, but this node {compute.user()}",
            "Let all our services log in as one user",
        )
    yield success("The compute and placement APIs accept them")


def check_service_token(node: Node) -> Iterator[Result]:
    """Check the token. A scheduler's file stands for the API's and conductors'."""
    if node.computes:
        report = failure
        harm = (
            "Cinder refuses to delete its attachments, so a server with a volume "
            "cannot be moved or evicted"
        )
    elif node.schedules:
        report = warning
        harm = (
            "if the API or a conductor has these options, Cinder refuses to delete "
            "the attachments of a server that moves"
        )
    else:
        return
    if not node.options[_GROUP].send_service_user_token:
        yield report(
            f"Nova sends no service token; {harm}",
            f"Set [{_GROUP}] send_service_user_token = true. {_LOGIN}",
        )
        return
    try:
        roles = _roles(node.options)
    except (exceptions.ClientException, cfg.Error) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        yield report(f"Nova cannot get a service token ({cause}); {harm}", _LOGIN)
        return
    if roles is None:
        yield report(f"[{_GROUP}] has no auth_type for a service token; {harm}", _LOGIN)
    elif "service" not in roles:
        yield warning(
            "Nova's service token lacks the service role. Cinder ignores it, unless "
            f"its service_token_roles names one of: {', '.join(roles) or 'no role'}",
            _LOGIN,
        )
    yield success("Nova sends one, with the service role")


def _roles(options: cfg.ConfigOpts) -> list[str] | None:
    """Log in as Nova does and return the token's roles, or None without a login."""
    loading.register_auth_conf_options(options, _GROUP)
    loading.register_session_conf_options(options, _GROUP)
    plugin: Any = loading.load_auth_from_conf_options(options, _GROUP)
    if not hasattr(plugin, "get_access"):
        return None
    session = loading.load_session_from_conf_options(
        options, _GROUP, timeout=options[_GROUP].timeout or DEFAULT_TIMEOUT
    )
    return sorted(plugin.get_access(session).role_names)
