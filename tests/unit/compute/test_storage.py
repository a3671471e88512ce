"""The probes of a host's stores, and its reading of its disks."""

import os
import socket
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest

from nova_uniserver import clock, conf
from nova_uniserver.compat import libvirt_disks
from nova_uniserver.compute.storage import latency, probes
from nova_uniserver.compute.storage.guests import GuestExaminer
from nova_uniserver.exception import Unreachable
from nova_uniserver.policy.health.storage import Disk, Guest
from tools.labcloud.waiting import until

XML = """
<domain><devices>
  <disk device="cdrom"><source file="/i/config"/><target dev="hda" bus="ide"/></disk>
  <disk device="cdrom"><target dev="hdb" bus="ide"/></disk>
  <disk device="disk">
    <source file="/i/swap"/><target dev="vdb" bus="virtio"/><alias name="virtio-disk1"/>
  </disk>
  <disk device="disk">
    <source protocol="rbd" name="volumes/v">
      <host name="2001:db8::1" port="3300"/><host name="192.0.2.1"/>
    </source>
    <target dev="sda" bus="scsi"/><alias name="scsi1-0-0-0"/><address controller="1"/>
  </disk>
</devices></domain>
"""


def test_the_root_disk_comes_first():
    monitors = frozenset(["2001:db8::1:3300", "192.0.2.1:6789"])
    assert libvirt_disks.disks(XML) == (
        Disk("sda", "scsi1-0-0-0", "scsi1", "", "volumes", monitors),
        Disk("vdb", "virtio-disk1", "virtio-disk1", "/i/swap"),
        Disk("hda", file="/i/config"),
    )


def test_a_thread_that_waits_in_the_kernel_is_found(tmp_path):
    # posix_spawn() waits as for a disk, until its child has opened the pipe.
    os.mkfifo(pipe := tmp_path / "pipe")
    action = (os.POSIX_SPAWN_OPEN, 0, str(pipe), os.O_RDONLY, 0)
    spawn = f"posix_spawn('/bin/true', ['true'], {{}}, file_actions=[{action}])"
    program = f"import os; os.{spawn}"
    with subprocess.Popen([sys.executable, "-c", program]) as child:
        process, seen = Path(f"/proc/{child.pid}"), [[]]

        def stays_blocked():
            seen.append(list(libvirt_disks.blocked_threads(process)))
            return seen[-1] and seen[-1] == seen[-2]

        try:
            until(stays_blocked, "a blocked thread", timeout=30)
        finally:
            pipe.write_text("")
    assert [name for name, _ in seen[-1]] == [f"thread/{child.pid}"]
    assert not list(libvirt_disks.blocked_threads(process))


def test_a_folder_that_is_no_network_mount_does_not_pass_for_the_store(tmp_path):
    for folder in (tmp_path, tmp_path / "missing"):
        with pytest.raises(Unreachable):
            probes.FileSystemProbe("store", folder).check()


def test_a_mounted_store_answers_with_and_without_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(probes, "is_network_mount", lambda folder: True)
    probe = probes.FileSystemProbe("store", tmp_path)
    probe.check()
    (tmp_path / ".uniserver-store").write_text("name")
    probe.check()
    assert probe.holds(Disk("vda", file=f"{tmp_path}/server/disk"))
    assert not probe.holds(Disk("vda", file=f"{tmp_path}2/server/disk"))


def test_a_cluster_answers_only_with_a_monitors_greeting():
    def address(listener):
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def greet():
        with monitor.accept()[0] as caller:
            caller.sendall(b"ceph v2\n")

    with (
        socket.create_server(("127.0.0.1", 0)) as frozen,
        socket.create_server(("127.0.0.1", 0)) as monitor,
    ):
        with pytest.raises(Unreachable):
            probes.MonitorProbe([address(frozen)], 0.05).check()
        threading.Thread(target=greet).start()
        probes.MonitorProbe([address(frozen), address(monitor)], 2).check()


def test_guests_whose_qemu_hangs_take_at_most_two_calls_to_libvirt():
    calls, answer = [], threading.Event()
    libvirt = types.SimpleNamespace(
        last_error=lambda *_: 0,
        blocked=lambda server: 0,
        waiting_threads=lambda server: frozenset(),
        completed=lambda server, disks: calls.append(server) or answer.wait(),
    )
    store = types.SimpleNamespace(probe=types.SimpleNamespace(holds=bool), answered=1)
    examiner, guests = (
        GuestExaminer(libvirt, 0.2),
        dict.fromkeys("abcd", Guest((Disk("vda"),))),
    )
    try:
        for _ in range(3):
            found = examiner.examine(guests, [store])
            assert found.keys() == guests.keys()
            assert [s for s, each in found.items() if each.sample.unread] == ["c", "d"]
        assert len(calls) == 2
    finally:
        answer.set()


class Machine:
    """A sysfs whose disks serve 100 reads a second."""

    def __init__(self, root, monkeypatch):
        self._root, self._now, self._spent = root, 0, 0
        monkeypatch.setattr(clock, "monotonic", lambda: self._now)
        (root / "block").mkdir()
        self.add("sda", "pci0/host0", "naa.1")
        self.add("sdb", "platform/host1/session1", "naa.2")
        self.add("dm-0", "virtual", "")
        self.restart()

    def add(self, name, parent, identity):
        folder = self._root / "devices" / parent / "block" / name
        (folder / "device").mkdir(parents=True)
        (folder / "device/wwid").write_text(identity)
        (self._root / "block" / name).symlink_to(folder)

    def restart(self):
        settings = conf.storage.settings(conf.load())
        self.watch = latency.LatencyWatch(self._root, self._root / "history", settings)

    def run(self, windows, milliseconds):
        for _ in range(windows * latency.WINDOW + 1):
            self._now, self._spent = self._now + 10, self._spent + 1000 * milliseconds
            reads = 100 * self._now
            for disk in (self._root / "block").iterdir():
                (disk / "stat").write_text(f"{reads} 0 {reads} {self._spent} 0 0 0 0 0")
            self.watch.run()
        return [(each.code, each.part, each.failing) for each in self.watch.conditions]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path, monkeypatch)
    assert not machine.run(4, 4)
    return machine


def test_a_slow_local_disk_is_named_by_a_history_that_outlasts_a_restart(machine):
    machine.restart()
    assert machine.run(3, 40) == [("slow", "/dev/sda (naa.1)", False)]
    machine.watch.reset()
    assert not machine.run(4, 40)


def test_a_new_disk_does_not_inherit_the_history(machine, tmp_path):
    (tmp_path / "block/sda/device/wwid").write_text("naa.3")
    assert not machine.run(4, 40)
