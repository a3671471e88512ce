"""A compute host of the lab."""

import contextlib
import fcntl
import json
import shlex
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from tools.labcloud import configs, control, guest, switches, units
from tools.labcloud.bmc import Bmc, note_time, times
from tools.labcloud.ceph_profile import ceph, network, ssh
from tools.labcloud.ceph_profile import options as ceph_options
from tools.labcloud.node import ENVIRONMENT, Node
from tools.labcloud.plan import (
    BIN,
    STORAGE_ADDRESS,
    STORAGE_NETWORK,
    LabError,
    Options,
    Plan,
    queue,
    write_ini,
)
from tools.labcloud.waiting import until

SERVICE = "compute"
# The same on every host, as a migration needs it.
INSTANCES = "/var/lib/instances"
# Enough to make a host Unreliable at its next poll.
BURST = 100
#: Of Nova's fake driver.
FAKE_VCPUS = 1000

_VIRSH = ("virsh", "-c", "qemu:///system")
_QEMU_WRAPPER = Path(__file__).with_name("linux_guest") / "qemu-system-x86_64"


class Host(Node):
    units: ClassVar = {SERVICE: units.COMPUTE}

    def __init__(self, plan: Plan, name: str) -> None:
        if name not in plan.hosts:
            raise LabError(
                f"no host {name!r}; the lab has {plan.hosts[0]} to {plan.hosts[-1]}"
            )
        super().__init__(name)
        self.plan, self.address = plan, plan.address(name)
        self.fake = plan.fake and name not in plan.real
        self.storage_address = plan.address(name, STORAGE_NETWORK)
        self.bmc, self._switches = Bmc(plan, name), switches.of(plan)
        self.values = self.home / "injector-values"
        #: Read after the lab's own nova.conf, and kept over a reboot.
        self.overrides = self.home / "overrides.conf"
        self.state_file = self.home / "state" / "uniserver" / f"{name}.json"
        #: Its shutdown_command creates the first, which firmware.py renames.
        self.shutdown_request = self.home / "shutdown-request"
        self.parked_mark = self.home / "parked"
        self._boots = self.home / "boots.log"

    @property
    def parked(self) -> bool:
        """Whether it has run its shutdown_command, and has not booted since."""
        return self.shutdown_request.exists() or self.parked_mark.exists()

    def boots(self) -> list[float]:
        """Return the times of each `boot`."""
        return times(self._boots)

    @contextlib.contextmanager
    def switching(self) -> Iterator[None]:
        """Wait until nobody else boots it or shuts it down, and keep them out."""
        with (self.home / "switching.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def boot(self, *, local_disks: bool = False) -> None:
        """Start all but the compute service and Neutron's agent."""
        if self.on:
            raise LabError(f"{self.name} is on already")
        self.bmc.dead.unlink(missing_ok=True)
        self.bmc.rebooting.unlink(missing_ok=True)
        self.shutdown_request.unlink(missing_ok=True)
        self.parked_mark.unlink(missing_ok=True)
        self.power_on()
        note_time(self._boots)
        self._start_system(local_disks=local_disks)

    def kill(self) -> None:
        """Cut the power, so that no connection is closed. The BMC then reads off."""
        if self.on:
            for switch in self._switches:
                switch.unplug(self.name)
            self.power_off()

    def kill_with_bmc(self) -> None:
        """Cut the power of the BMC too, which does not answer until the next `boot`."""
        self.bmc.dead.touch()
        self.kill()

    def hang(self) -> None:
        """Stop the host with its kernel. Its BMC reads on, and nothing answers."""
        self.cut()
        self.freeze()

    def resume(self) -> None:
        """End a hang."""
        self.thaw()
        self.heal()

    def shut_down(self) -> None:
        """Stop the compute service and the guests cleanly, and then power off."""
        self._stop_system()
        self.kill()

    def reboot(self, *, cleanly: bool, seconds: float = 0) -> bool:
        """Reboot, with this many seconds in the firmware. The BMC reads on throughout.

        Return whether the compute service is back, which a fence prevents.
        """
        self._require_power()
        cuts = self.bmc.cuts()
        try:
            if cleanly:
                self._stop_system()
            self.bmc.rebooting.touch()
            self.kill()
            time.sleep(seconds)
            if self.bmc.cuts() == cuts:
                self.power_on()
                self._start_system()
                self.start_service()
        except LabError:
            if self.bmc.cuts() == cuts:
                raise
        finally:
            self.bmc.rebooting.unlink(missing_ok=True)
        if fenced := self.bmc.cuts() != cuts:
            self.kill()
        return not fenced

    def cut(self) -> None:
        """Disconnect the host from all networks."""
        self._require_power()
        for switch in self._switches:
            switch.disconnect(self.name)

    def cut_management(self) -> None:
        """Disconnect the management network alone. The guests go on working."""
        self._require_power()
        switches.MANAGEMENT.disconnect(self.name)

    def cut_storage(self) -> None:
        """Disconnect Ceph or the shared file system alone. The heartbeat goes on."""
        self._require_power()
        switches.STORAGE.disconnect(self.name)

    def heal(self) -> None:
        """Connect all networks again, after any of the three cuts."""
        self._require_power()
        for switch in self._switches:
            switch.connect(self.name)

    def kill_guest(self, server: str) -> None:
        """Kill the server's QEMU, as the OOM killer would."""
        self.run(["kill", "-KILL", str(self.qemu_pid(server))])

    def panic_guest(self, server: str) -> None:
        """Make the guest's kernel panic. The counting guest only reports a panic."""
        self._fail_guest(server, "panic")

    def hang_guest(self, server: str) -> None:
        """Stop the guest's output, I/O, agent and watchdog daemon until it is reset."""
        self._fail_guest(server, "hang")

    def power_off_guest(self, server: str) -> None:
        """Make the guest power itself off."""
        try:
            self._fail_guest(server, "poweroff")
        except LabError:
            # QEMU can end before it has answered.
            until(lambda: server not in self.guests(), "the guest to power off", 10)

    def make_guest_write(self, server: str) -> None:
        """Make the counting guest write to its disk, as it does only at its boot."""
        self.run([*_VIRSH, "send-key", server, "KEY_SPACE"])

    def qemu_pid(self, server: str) -> int:
        """Return the process id that the server's QEMU has on this host."""
        found = self.output(["pgrep", "-f", f"^[^ ]*qemu-system.* -uuid {server}"])
        if not found:
            raise LabError(f"no QEMU runs server {server} on {self.name}")
        return int(found.split()[0])

    def configure(self, *layers: Options) -> None:
        """Set the options that the service adds to the lab's from its next start."""
        write_ini(self.overrides, *layers)

    def start_service(self, *, stock: bool = False) -> None:
        self.values.touch()
        self.overrides.touch()
        ours, *arguments = units.COMPUTE.command(self._write_conf(), self.overrides)
        command = ["nova-compute" if stock else ours, *arguments]
        control.in_parallel(
            lambda: self.start_nova(SERVICE, command), self.ensure_network_agent
        )

    def ensure_network_agent(self) -> None:
        """Start Neutron's agent if the profile has one and it does not run."""
        if self.plan.ceph and not self.service_pid(network.AGENT):
            network.start_agent(self.plan, self)

    def inject(self) -> None:
        with self.values.open("a") as file:
            file.write("1\n" * BURST)

    def repair(self) -> None:
        self.stop(SERVICE)
        self.forget()
        self.start_service()

    def forget(self) -> None:
        """Delete the host's errors and its state. Its service must be stopped."""
        self.values.write_text("")
        self.state_file.unlink(missing_ok=True)

    def guests(self) -> set[str]:
        """Return the servers that QEMU runs here."""
        listed = self.output([*_VIRSH, "list", "--uuid"])
        if listed is None:
            raise LabError(f"libvirt on {self.name} does not answer")
        return set(listed.split())

    def _require_power(self) -> None:
        if not self.on:
            raise LabError(f"{self.name} is off")

    def _fail_guest(self, server: str, how: str) -> None:
        if self.plan.ceph:
            program = {"path": "/bin/fail", "arg": [how]}
            request = json.dumps({"execute": "guest-exec", "arguments": program})
            command = ["qemu-agent-command", "--timeout=30", request]
        else:
            command = ["qemu-monitor-command", "--hmp", guest.FAILURES[how]]
        self.run([*_VIRSH, command[0], server, *command[1:]])

    def _start_system(self, *, local_disks: bool = False) -> None:
        for switch in self._switches:
            switch.plug(self.plan, self)
        self._mount_disks(local=local_disks or self.plan.fake or self.plan.ceph)
        if self.plan.ceph:
            ceph.mount_configuration(self)
            network.start_open_vswitch(self)
            ssh.start(self)
        if not self.fake:
            self.start_libvirt()

    def _stop_system(self) -> None:
        self.stop(SERVICE)
        for server in self.guests() if self.service_pid("libvirtd") else ():
            # So that the storage releases its locks. It may have ended by itself.
            self.output([*_VIRSH, "destroy", "--graceful", server])

    def _mount_disks(self, *, local: bool) -> None:
        self.run(["mkdir", "-p", INSTANCES, self.home / "disks", self.home / "state"])
        if local:
            self.run(["mount", "--bind", self.home / "disks", INSTANCES])
        else:
            source = [
                f"--volfile-server={STORAGE_ADDRESS}",
                f"--volfile-id={control.VOLUME}",
            ]
            uncached = ["--attribute-timeout=0", "--entry-timeout=0"]
            log = f"--log-file={self.log('gluster')}"
            self.run(["glusterfs", *source, *uncached, log, INSTANCES], "gluster")

    def start_libvirt(self, auth: str = "none") -> None:
        # It holds the guests' definitions, which must outlast a reboot.
        etc = self.home / "libvirt"
        etc.mkdir(exist_ok=True)
        (etc / "libvirtd.conf").write_text(
            f'host_uuid = "{uuid.uuid5(uuid.NAMESPACE_DNS, self.name)}"\n'
            'listen_addr = "0.0.0.0"\n'
            f'listen_tls = 0\nlisten_tcp = 1\nauth_tcp = "{auth}"\n'
            'auth_unix_rw = "none"\nauth_unix_ro = "none"\n'
        )
        (etc / "qemu.conf").write_text(
            'user = "root"\ngroup = "root"\nsecurity_driver = "none"\n'
            "cgroup_controllers = []\nnamespaces = []\n"
            "dynamic_ownership = 0\nremember_owner = 0\n"
            f'migration_address = "{self.address}"\n'
        )
        self.run(["mount", "--mkdir", "--bind", etc, "/etc/libvirt"])
        # Its own, should the machine run libvirt too.
        self.run(["mount", "--mkdir", "-t", "tmpfs", "tmpfs", "/var/lib/libvirt"])
        # libvirt looks its default user up before it reads ours. It may exist.
        self.output(["useradd", "--system", "--user-group", "libvirt-qemu"])
        self.spawn("virtlogd", ["virtlogd"])
        if self.plan.ceph:
            # As in devstack, libvirt is reached only through SSH.
            path = f"{_QEMU_WRAPPER.parent}:{ENVIRONMENT['PATH']}"
            self.spawn("libvirtd", ["libvirtd"], {"PATH": path})
        else:
            self.spawn("libvirtd", ["libvirtd", "--listen"])
        version = [*_VIRSH, "version"]
        self.await_service("libvirtd", lambda: self.output(version))
        if self.plan.ceph:
            ceph.define_secret(self)

    def _write_conf(self) -> Path:
        helper = {"helper_command": BIN / "privsep-helper"}
        driver = (
            "fake.FakeDriverWithoutFakeNodes" if self.fake else "libvirt.LibvirtDriver"
        )
        own: Options = {
            "DEFAULT": {
                "host": self.name,
                "my_ip": self.address,
                "transport_url": queue(self.plan, "cell1"),
                "compute_driver": driver,
                "state_path": self.home / "state",
                "instances_path": INSTANCES,
                "initial_cpu_allocation_ratio": 16,
            },
            "libvirt": {
                "virt_type": "qemu",
                "cpu_mode": "none",
                "live_migration_scheme": "tcp",
                "live_migration_inbound_addr": self.address,
            },
            "vnc": {"enabled": False},
            "nova_sys_admin": helper,
            "privsep_osbrick": helper,
            "workarounds": {"disable_group_policy_check_upcall": True},
            "filter_scheduler": {"track_instance_changes": False},
            # A fake host has no disks to lose.
            "uniserver": {"poll_interval": 1, "disk_store": "none"}
            if self.fake
            else {"poll_interval": 1},
            # The machine's own hardware is no part of the lab.
            "uniserver_sources": {"enabled": ""},
            "uniserver_power": {
                "shutdown_command": shlex.join(["touch", str(self.shutdown_request)])
            },
            "uniserver_pages": {"max_pages": 0},
            "uniserver_injector": {
                "enabled": True,
                "values_file": self.values,
                "interval": 0.01,
            },
        }
        return write_ini(
            self.home / "nova.conf",
            configs.nova_common(self.plan, "host"),
            own,
            ceph_options.compute() if self.plan.ceph else {},
        )
