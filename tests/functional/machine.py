"""The demo's pretend machine, with the faults that a test can give it."""

import errno
import threading

from nova_uniserver.demo import machine as demo


class Machine(demo.Machine):
    def __init__(self, *args, **more):
        super().__init__(*args, **more)
        #: By how many seconds the machine's wall clock is ahead of the true time.
        self.clock_error = 0.0
        #: Servers whose live migration does not converge.
        self.restless = set()
        #: Servers whose snapshot hangs, and those whose snapshot fails.
        self.slow_disks = set()
        self.bad_disks = set()
        #: Without it, the service falls back to the Linux sources.
        self.has_error_call = True
        self.polls = 0
        self._changed = threading.Condition()
        self._verdicts = {}
        self.copying = set()

    def now(self):
        self.polls += 1
        return super().now() + self.clock_error

    def driver(self, virtapi):
        return MachineDriver(virtapi, self)

    def halt_service(self):
        super().halt_service()
        self.orphan_migrations()

    def get_connection(self):
        return self if self.has_error_call else object()

    def copy_memory(self, server):
        """Block until a live migration gets through, fails, or loses its service."""
        with self._changed:
            self.copying.add(server)
            self._changed.wait_for(
                lambda: server not in self.restless or server in self._verdicts
            )
            self.copying.remove(server)
            self._changed.notify_all()
            return self._verdicts.pop(server, True)

    def read_disk(self, server):
        with self._changed:
            self._changed.wait_for(lambda: server not in self.slow_disks)
        if server in self.bad_disks:
            raise OSError(errno.EIO, "The disk cannot be read")

    def end_migration(self, server, *, completed):
        with self._changed:
            if server in self.copying:
                self._verdicts[server] = completed
                self._changed.notify_all()

    def orphan_migrations(self):
        """End the copies without telling anybody, as when the service is killed."""
        with self._changed:
            self._verdicts.update(dict.fromkeys(self.copying))
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self.copying)

    def calm_down(self):
        """Let every migration converge, and every snapshot end."""
        with self._changed:
            self.restless.clear()
            self.slow_disks.clear()
            self._changed.notify_all()


class MachineDriver(demo.MachineDriver):
    def resume_state_on_host_boot(self, context, instance, network_info, *args):
        self.power_on(context, instance, network_info)

    def live_migration(
        self,
        context,
        instance,
        dest,
        post_method,
        recover_method,
        block_migration=False,
        migrate_data=None,
    ):
        completed = self.machine.copy_memory(instance.uuid)
        if completed:
            methods = post_method, recover_method
            super().live_migration(
                context, instance, dest, *methods, block_migration, migrate_data
            )
        elif completed is not None:
            recover_method(
                context, instance, dest, migrate_data, migration_status="cancelled"
            )

    def live_migration_abort(self, instance):
        self.machine.end_migration(instance.uuid, completed=False)

    def live_migration_force_complete(self, instance):
        self.machine.end_migration(instance.uuid, completed=True)

    def snapshot(self, context, instance, image_id, update_task_state):
        self.machine.read_disk(instance.uuid)
        super().snapshot(context, instance, image_id, update_task_state)

    def migrate_disk_and_power_off(self, context, instance, *args, **kwargs):
        self.power_off(instance)
