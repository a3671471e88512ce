"""What the commands that talk to a cloud share.

Listing the commands loads them all, so they import what is slow only as they run.
"""

import argparse
from typing import TYPE_CHECKING, Any

from cliff import command

from nova_uniserver.cli import arguments
from nova_uniserver.exception import BadInput

if TYPE_CHECKING:
    from nova_uniserver.cloud.compute import ComputeApi
    from nova_uniserver.cloud.service import Service

NO_SUCH_HOST = "no compute service has the host"


class FleetCommand(command.Command):
    """Runs in nova-uniserver, and in the openstack client with its credentials."""

    auth_required = True

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        if not hasattr(self.app, "client_manager"):
            parser.add_argument(
                "--os-cloud",
                metavar="NAME",
                help="an admin's entry in clouds.yaml (default: the OS_* variables)",
            )
        return parser

    def connect(self, parsed_args: argparse.Namespace) -> "ComputeApi":
        from openstack import config

        from nova_uniserver.cloud.compute import ComputeApi
        from nova_uniserver.conf.auth import DEFAULT_TIMEOUT, Access

        try:
            if manager := getattr(self.app, "client_manager", None):
                region, session = manager.sdk_connection.config, manager.session
            else:
                region = config.OpenStackConfig().get_one(parsed_args.os_cloud)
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
                region.get_endpoint("placement"),
            )
        )


def services(api: "ComputeApi", hosts: list[str]) -> list["Service"]:
    from nova_uniserver.cloud.service import COMPUTE

    known = {each.host: each for each in api.services() if each.binary == COMPUTE}
    for host in hosts:
        arguments.check_known(host, known, NO_SUCH_HOST)
    return [known[host] for host in dict.fromkeys(hosts)]
