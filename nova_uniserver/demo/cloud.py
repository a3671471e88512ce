"""Starts and stops the embedded cloud and our services in it."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from unittest import mock

from keystoneauth1 import loading
from nova import service
from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.cloud.compute import ComputeApi
from nova_uniserver.cloud.marks.aggregate import MarkStore
from nova_uniserver.demo import endpoints, fake_bmc
from nova_uniserver.demo.client import Client
from nova_uniserver.demo.control_plane import ControlPlane
from nova_uniserver.demo.machine import Machine
from nova_uniserver.demo.waiting import wait_until
from nova_uniserver.recovery.service import RecoveryService
from nova_uniserver.reporting import events

#: Values by group and name, as in nova.conf.
Options = Mapping[str, Mapping[str, Any]]

_COMPUTE = "nova_uniserver.demo.machine.MachineManager"
_SCHEDULER = "nova_uniserver.scheduler.manager.UniServerSchedulerManager"
_IDLE_TIME = "futurist._thread.ThreadWorker.MAX_IDLE_FOR"
_STOCK_COMPUTE = service.SERVICE_MANAGERS["nova-compute"]
#: With these options a dead host is noticed within seconds.
WATCHFUL: Options = {
    "DEFAULT": {"report_interval": 1},
    "uniserver": {"disk_store": "shared", "poll_interval": 0.5},
    "uniserver_fencing": {
        "watch_interval": 0.5,
        "silence": 3,
        "settle_time": 0,
        "retry_interval": 0.5,
    },
    "uniserver_recovery": {"interval": 2},
    "uniserver_evacuation": {"retry_interval": 0.5, "max_retry_interval": 60},
}
_DEFAULTS: Options = {
    "DEFAULT": {
        "cpu_allocation_ratio": 1.0,
        # All hosts in this process share one pool of threads.
        "max_concurrent_live_migrations": 8,
        # Periodic tasks are off, but heartbeats are not.
        "service_down_time": 3600,
    },
    "quota": {"instances": -1, "cores": -1, "ram": -1},
    "uniserver": {"poll_interval": 0.05, "fleet_cache_time": 1},
    "uniserver_drain": {"retry_interval": 0.3, "max_retry_interval": 2},
    "uniserver_fencing": {"watch_interval": 0.3},
    "uniserver_recovery": {"interval": 0.3, "restore_delay": 0.3},
}


class Cloud:
    """The embedded cloud, as a context manager. Nova's globals allow one at a time."""

    def __init__(self, options: Options | None = None, cells: int = 1) -> None:
        self._options, self._cells = options or {}, cells
        self._services: dict[str, Any] = {}
        self.endpoints = endpoints.Endpoints()
        self.machines: dict[str, Machine] = {}
        self.events: list[events.Event] = []

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self.directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            stack.enter_context(events.listening(self.events.append))
            defaults = merged(_DEFAULTS, self._options)["DEFAULT"]
            self._nova = ControlPlane(self.endpoints, self._cells, defaults)
            stack.callback(self._nova.doCleanups)
            self._nova.setUp()
            # Nova's fixtures wake each idle thread a hundred times a second.
            stack.enter_context(mock.patch(_IDLE_TIME, 0.25))
            stack.callback(self._let_work_finish)
            self._configure()
            with mock.patch.dict(
                service.SERVICE_MANAGERS, {"nova-scheduler": _SCHEDULER}
            ):
                self.scheduler = self._nova.start_service("scheduler").manager
            self.admin = Client(endpoints.ADMIN)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def start_recovery(
        self, options: Options | None = None, coming: Iterable[str] = ()
    ) -> RecoveryService:
        """Start a recovery service that can fence the present and the coming hosts."""
        devices, names = self.directory / "devices", (*self.machines, *coming)
        devices.write_text(
            fake_bmc.devices(fake_bmc.FakeBmc(self.directory, n) for n in names)
        )
        fencing = {conf.fencing.GROUP: {"devices_file": str(devices)}}
        with _overridden(fencing), _overridden(options or {}):
            recovery = RecoveryService(cfg.CONF)
        recovery.start()
        self._stack.callback(recovery.stop)
        return recovery

    def await_trust(self, hosts: Iterable[str]) -> None:
        """Wait until a recovery service trusts a fence device of each host."""
        store = MarkStore(ComputeApi(self.admin.access))
        wait_until(
            lambda: set(hosts) <= store.read().trust.keys(),
            "the fence devices to be trusted",
        )

    def start(
        self, machine: Machine, options: Options | None = None, *, stock: bool = False
    ) -> Machine:
        """Start the compute service, ours or Nova's, with options of its own.

        Ours does not return while the host is forced down.
        """
        machine.bmc = fake_bmc.FakeBmc(self.directory, machine.name)
        if not machine.bmc.on:
            machine.lose_guests()
            machine.bmc.switch_on()
        managers = {"nova-compute": _STOCK_COMPUTE if stock else _COMPUTE}
        with (
            _overridden(options or {}),
            mock.patch.dict(service.SERVICE_MANAGERS, managers),
            mock.patch(
                "nova.virt.driver.load_compute_driver",
                lambda virtapi, name=None: machine.driver(virtapi),
            ),
        ):
            started = self._nova.start_service("compute", machine.name, machine.cell)
        self._services[machine.name], self.machines[machine.name] = started, machine
        return machine

    def stop(self, machine: Machine, *, cleanly: bool = True) -> None:
        running = self._services.pop(machine.name)
        if not cleanly:
            machine.halt_service()
        running.stop()

    def cut(self, machine: Machine) -> None:
        """Cut the machine off the network. Its BMC answers, and its guests run on."""
        machine.bmc.stop_answering()
        self.stop(machine, cleanly=False)

    def crash(self, machine: Machine) -> None:
        self.cut(machine)
        machine.lose_guests()

    def _configure(self) -> None:
        conf.register(cfg.CONF)
        credentials = self.directory / "auth.conf"
        credentials.write_text(
            f"[{conf.auth.GROUP}]\nauth_type = v3password\n"
            f"auth_url = {endpoints.KEYSTONE}\nuser_id = {endpoints.SERVICE_USER}\n"
            "password = none\nproject_id = service\n"
        )
        # An auth plug-in's options do not exist until it loads, so only a file will do.
        cfg.CONF([], default_config_files=[str(credentials)], default_config_dirs=[])
        self._nova.addCleanup(_forget_credentials)
        paths: Options = {
            "DEFAULT": {"state_path": str(self.directory)},
            "uniserver_sources": {"sysfs_root": str(self.directory / "sys")},
            "uniserver_fencing": {
                "probe_command": fake_bmc.probe_command(self.directory),
                # Its hosts have no addresses.
                "probe_ports": [],
            },
        }
        for options in (_DEFAULTS, paths, self._options):
            for group, values in options.items():
                self._nova.flags(group=_group(group), **values)

    def _let_work_finish(self) -> None:
        """Let all tasks end, since a leftover thread would disturb the next cloud."""
        for running in self._services.values():
            if agent := getattr(running.manager, "agent", None):
                agent.halt()
        if self._services:
            with contextlib.suppress(TimeoutError):
                wait_until(self.admin.idle, "the cloud to be idle", timeout=5)


def merged(*layers: Options) -> Options:
    """Return the options of all layers. A later layer overrides an earlier one."""
    groups = {group for layer in layers for group in layer}
    return {
        group: {k: v for layer in layers for k, v in layer.get(group, {}).items()}
        for group in groups
    }


@contextlib.contextmanager
def _overridden(options: Options) -> Iterator[None]:
    """Override the shared configuration while a service starts and reads it."""
    with contextlib.ExitStack() as stack:
        for name, values in options.items():
            group = _group(name)
            for key, value in values.items():
                before = (cfg.CONF[group] if group else cfg.CONF)[key]
                stack.callback(cfg.CONF.set_override, key, before, group)
                cfg.CONF.set_override(key, value, group)
        yield


def _forget_credentials() -> None:
    """Unregister the plug-in's required options, which would fail the next cloud."""
    cfg.CONF.clear()
    options = loading.get_auth_plugin_conf_options("v3password")
    cfg.CONF.unregister_opts(options, conf.auth.GROUP)


def _group(name: str) -> str | None:
    return None if name == "DEFAULT" else name
