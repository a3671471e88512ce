"""What the commands that talk to a cloud share."""

import argparse
import difflib
from typing import Any

from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.service import COMPUTE, Service
from nova_uniserver.conf.auth import DEFAULT_TIMEOUT, Access
from nova_uniserver.exception import BadInput


def add_cloud_option(parser: Any) -> Any:
    parser.add_argument(
        "--os-cloud",
        metavar="NAME",
        help="an admin's entry in clouds.yaml (default: the OS_ variables)",
    )
    return parser


def connect(arguments: argparse.Namespace) -> ComputeApi:
    # It is slow to import, and the other commands do without it.
    from openstack import config

    try:
        region = config.OpenStackConfig().get_one(arguments.os_cloud)
        session = region.get_session()
    except Exception as error:
        raise BadInput(
            f"no credentials in --os-cloud or the OS_ variables: {error}"
        ) from None
    session.timeout = session.timeout or DEFAULT_TIMEOUT
    interface = region.get_interface("compute")
    return ComputeApi(
        Access(
            session,
            region.get_region_name("compute") or None,
            interface if isinstance(interface, str) else "public",
            region.get_endpoint("compute"),
        )
    )


def services(api: ComputeApi, hosts: list[str]) -> list[Service]:
    known = {each.host: each for each in api.services() if each.binary == COMPUTE}
    for host in hosts:
        if host not in known:
            close = difflib.get_close_matches(host, known, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise BadInput(f"no compute service has the host {host!r}{hint}")
    return [known[host] for host in dict.fromkeys(hosts)]
