"""What the commands that talk to a cloud share.

Listing the commands loads them all, so they import what is slow only as they run.
"""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from cliff import command

from nova_uniserver.cli import arguments, output
from nova_uniserver.exception import NO_SUCH_HOST, BadInput, check_known

if TYPE_CHECKING:
    from nova_uniserver.cloud.compute import ComputeApi
    from nova_uniserver.cloud.service import Service
    from nova_uniserver.status.overview import FleetOverview

Host = TypeVar("Host")
_TIMES = ("since", "drill_ends", "paused", "maintenance", "quarantined")


class FleetCommand(command.Command):
    """A command of nova-uniserver, and of the openstack client with its login."""

    auth_required = True

    def get_parser(self, prog_name: str) -> Any:
        parser = super().get_parser(prog_name)
        if not hasattr(self.app, "client_manager"):
            parser.add_argument(
                "--os-cloud",
                metavar="NAME",
                help="your entry in clouds.yaml (default: the OS_* variables)",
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


class OverviewCommand(FleetCommand):
    """A command that needs the services' options too."""

    def get_parser(self, prog_name: str) -> Any:
        return arguments.add_config_files(super().get_parser(prog_name))

    def overview(self, parsed_args: argparse.Namespace) -> "FleetOverview":
        from nova_uniserver.status.overview import FleetOverview

        return FleetOverview(self.connect(parsed_args), parsed_args.config_file)


def host(known: Mapping[str, Host], name: str) -> Host:
    """Return the host of this name, or raise BadInput with the closest name."""
    check_known(name, known, NO_SUCH_HOST)
    return known[name]


def services(api: "ComputeApi", hosts: list[str]) -> list["Service"]:
    """Return the compute services of these hosts, or raise BadInput."""
    from nova_uniserver.status import controls

    return controls.services(api, hosts)


def readable(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Return a host's fields, with the times as text."""
    return {k: output.moment(v) if k in _TIMES else v for k, v in fields.items()}
