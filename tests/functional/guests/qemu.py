"""A pretend machine whose guests can crash, panic and hang.

The lab's tests show that libvirt and QEMU behave as it does.
"""

import collections
import itertools
import queue

from nova.compute import power_state

from nova_uniserver.policy.health.guests import GuestEvent, GuestState
from nova_uniserver.policy.health.guests_watch import Probe
from tests.functional.machine import Machine, MachineDriver


class QemuMachine(Machine):
    def __init__(self, name):
        super().__init__(name)
        self.dead, self.frozen, self.hung = set(), set(), set()
        #: By server: its new QEMUs, its resets, and the probes of it that have begun.
        self.starts, self.resets, self.probes = (collections.Counter() for _ in "abc")
        #: By server, an event for which its probes wait.
        self.stalls = {}
        self.looks = 0
        self._output = itertools.count()

    def driver(self, virtapi):
        # A new service has heard none of the earlier events.
        self._events = queue.SimpleQueue()
        return QemuDriver(virtapi, self)

    def emit(self, server, event):
        self._events.put((server, event))

    def kill_qemu(self, server):
        self.dead.add(server)
        self.shut_down(server)

    def shut_down(self, server):
        self.guests[server].state = power_state.SHUTDOWN
        self.emit(server, GuestEvent.STOPPED)

    # As compat.libvirt_domains.Domains.

    def events(self, timeout):
        try:
            return list(filter(None, [self._events.get(timeout=timeout)]))
        except queue.Empty:
            return []

    def interrupt(self):
        self._events.put(None)

    def failed(self):
        self.looks += 1
        return {each: self.state(each) for each in (self.dead | self.frozen)}

    def state(self, server):
        if server in self.dead:
            return GuestState.DEAD
        if server in self.frozen:
            return GuestState.PANICKED
        return {
            power_state.RUNNING: GuestState.RUNNING,
            power_state.PAUSED: GuestState.PAUSED,
        }.get(getattr(self.guests.get(server), "state", None), GuestState.OFF)

    def probe_output(self, server, log=None):
        self.probes[server] += 1
        if stall := self.stalls.get(server):
            stall.wait()
        if self.state(server) is not GuestState.RUNNING:
            return None
        return Probe("silent" if server in self.hung else next(self._output))

    def probe_agent(self, server):
        probe = self.probe_output(server)
        return probe and probe._replace(answered=server not in self.hung)

    def reset(self, server):
        self.resets[server] += 1
        self.hung.discard(server)
        self.frozen.discard(server)
        self.emit(server, GuestEvent.REBOOTED)


class QemuDriver(MachineDriver):
    def __init__(self, virtapi, machine):
        super().__init__(virtapi, machine)
        self.uniserver_domains = machine

    def power_on(self, context, instance, *args, **more):
        super().power_on(context, instance, *args, **more)
        self.machine.starts[instance.uuid] += 1
        self.machine.dead.discard(instance.uuid)
        self.machine.emit(instance.uuid, GuestEvent.BOOTED)

    def reboot(self, context, instance, network_info, *args, **more):
        self.power_on(context, instance, network_info)

    def destroy(self, context, instance, *args, **more):
        super().destroy(context, instance, *args, **more)
        self.machine.dead.discard(instance.uuid)

    def live_migration(self, context, instance, dest, post_method, recover, *rest):
        if (
            self.machine.copy_memory(instance.uuid)
            and instance.uuid in self.machine.dead
        ):
            # As libvirt's driver does when the guest has stopped.
            post_method(context, instance, dest, *rest)
            raise RuntimeError("domain is not running")
        super().live_migration(context, instance, dest, post_method, recover, *rest)
