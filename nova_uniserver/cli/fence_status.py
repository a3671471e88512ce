"""nova-uniserver fence status"""

import argparse
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import arguments, output
from nova_uniserver.exception import BadInput

if TYPE_CHECKING:
    from oslo_config import cfg

    from nova_uniserver.recovery.fencing.devices import Devices


class FenceStatus(output.Table):
    """Read the hosts' power from their fence devices. Nothing is switched."""

    def get_parser(self, prog_name: str) -> Any:
        parser = add_config_files(super().get_parser(prog_name))
        parser.add_argument(
            "hosts", nargs="*", metavar="HOST", help="(default: all that have a device)"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.recovery.fencing import readings

        options, devices = load(parsed_args, parsed_args.hosts)
        hosts = parsed_args.hosts or devices.hosts
        found = readings.read(devices, hosts, options.uniserver_fencing.agent_timeout)
        return ("host", "power", "devices"), [
            (
                host,
                readings.power(devices.levels(host), taken).value,
                {
                    each.device.label: f"{each.power} ({each.cause})"
                    if each.cause
                    else each.power.value
                    for each in taken
                },
            )
            for host, taken in found.items()
        ]


def add_config_files(parser: Any) -> Any:
    parser.set_defaults(fit_width=True)
    return arguments.add_config_files(parser, "those that the recovery service finds")


def load(
    parsed_args: argparse.Namespace, hosts: list[str]
) -> tuple["cfg.ConfigOpts", "Devices"]:
    """Return the recovery service's options and devices, which must know the hosts."""
    from nova_uniserver import conf
    from nova_uniserver.conf import nova
    from nova_uniserver.recovery.fencing.devices import Devices

    options = conf.load(nova.files(parsed_args.config_file, "nova-uniserver-recovery"))
    path = conf.fencing.settings(options).devices_file
    if not path:
        raise BadInput(
            f"[{conf.fencing.GROUP}] devices_file is not set; name the recovery "
            "service's file with --config-file"
        )
    devices = Devices(path)
    for host in hosts:
        arguments.check_known(host.lower(), devices.hosts, f"{path} has no device for")
    return options, devices
