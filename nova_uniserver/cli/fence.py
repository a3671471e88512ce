"""nova-uniserver fence status and fence test"""

import argparse
import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nova_uniserver.cli import arguments, fleet, output
from nova_uniserver.exception import NO_SUCH_HOST, BadInput, check_known

if TYPE_CHECKING:
    from oslo_config import cfg

    from nova_uniserver.cloud.compute import ComputeApi
    from nova_uniserver.recovery.fencing.devices import Devices

_LONGEST_BOOT = 86400


class FenceStatus(output.Table):
    """Read the hosts' power from their fence devices. Nothing is switched."""

    def get_parser(self, prog_name: str) -> Any:
        parser = _add_config_files(super().get_parser(prog_name))
        parser.add_argument(
            "hosts", nargs="*", metavar="HOST", help="(default: all that have a device)"
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver.recovery.fencing import readings

        options, devices = _load(parsed_args, parsed_args.hosts)
        hosts = parsed_args.hosts or devices.hosts
        timeout = options.uniserver_fencing.agent_timeout
        found = readings.read(devices.readable, hosts, timeout)
        return ("host", "power", "devices"), [
            (
                host,
                readings.power(devices.levels(host), taken).value,
                {each.device.label: str(each) for each in taken},
            )
            for host, taken in found.items()
        ]


class FenceTest(fleet.FleetCommand, output.Table):
    """Switch an empty host off and on with each fence level. Exits 1 if one fails."""

    def get_parser(self, prog_name: str) -> Any:
        parser = _add_config_files(super().get_parser(prog_name))
        parser.add_argument("host", metavar="HOST")
        parser.add_argument(
            "--boot-timeout",
            type=int,
            default=1200,
            metavar="SECONDS",
            help="how long the host may take to come back (default: %(default)s)",
        )
        return parser

    def take_action(self, parsed_args: argparse.Namespace) -> output.Rows:
        from nova_uniserver import conf
        from nova_uniserver.cloud.marks.aggregate import MarkStore
        from nova_uniserver.recovery.fencing.power_test import LevelResult, PowerTest
        from nova_uniserver.status import hosts as overview

        name, boot_timeout = parsed_args.host, parsed_args.boot_timeout
        if not 1 <= boot_timeout <= _LONGEST_BOOT:
            raise BadInput(f"--boot-timeout: must be from 1 to {_LONGEST_BOOT}")
        options, devices = _load(parsed_args, [name])
        if not devices.switches(name):
            raise BadInput(f"{name} has no device that switches its power")
        api = self._api(parsed_args, options)
        hosts = overview.hosts(api, MarkStore(api).read())
        check_known(name, hosts, NO_SUCH_HOST)
        settings = conf.fencing.settings(options)
        with _deferred_signals() as interrupted:
            test = PowerTest(api, hosts[name], settings, boot_timeout, interrupted)
            outcomes = test.run(devices.levels(name))
        good = (LevelResult.PASSED, LevelResult.SKIPPED)
        self.status = int(any(each.result not in good for each in outcomes))
        return ("host", "level", "result", "details"), [
            (name, each.level.label, each.result.value, each.details)
            for each in outcomes
        ]

    def _api(
        self, parsed_args: argparse.Namespace, options: "cfg.ConfigOpts"
    ) -> "ComputeApi":
        """Log in as the admin if one is named, or else as the recovery service."""
        from nova_uniserver.cloud.compute import ComputeApi
        from nova_uniserver.conf import auth

        named = parsed_args.os_cloud or {"OS_CLOUD", "OS_AUTH_URL"} & os.environ.keys()
        if named or not options[auth.GROUP].auth_type:
            return self.connect(parsed_args)
        return ComputeApi(auth.access(options))


def _add_config_files(parser: Any) -> Any:
    parser.set_defaults(fit_width=True)
    return arguments.add_config_files(parser, "those that the recovery service finds")


def _load(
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
        check_known(host.lower(), devices.hosts, f"{path} has no device for")
    return options, devices


@contextlib.contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """Turn Ctrl-C, a kill and a lost terminal into an event, so the power returns."""
    interrupted = threading.Event()
    with contextlib.ExitStack() as stack:
        # Only the main thread may set handlers.
        with contextlib.suppress(ValueError):
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                before = signal.signal(number, lambda *_: interrupted.set())
                stack.callback(signal.signal, number, before)
        yield interrupted
