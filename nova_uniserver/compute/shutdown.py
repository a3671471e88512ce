"""Shuts the host down when it is parked, unless it has or expects a server."""

import signal

from nova_uniserver import programs
from nova_uniserver.compute.collaborator import Collaborator
from nova_uniserver.compute.migration import allocations
from nova_uniserver.exception import BadInput
from nova_uniserver.reporting.events import Kind

# Seconds. The answer must reach the sender before Nova stops waiting for it.
_TIMEOUT = 30.0
# A shutdown may end the command that has begun it. A shell reports that as 143.
_BEGUN = 0, -signal.SIGTERM, 128 + signal.SIGTERM


class Shutdown(Collaborator):
    def run(self) -> None:
        """Begin the shutdown, or raise BadInput with the reason not to.

        A refusal returns the host to service, so none is given once it may go down.
        """
        agent, command = self._manager.agent, self._settings.shutdown_command
        assert agent is not None
        if self._executor.dry_run:
            raise BadInput("its service is in a dry run")
        if not command:
            raise BadInput("it has no [uniserver_power] shutdown_command")
        try:
            # The command may leave the service no time to record its own stop.
            agent.expect_shutdown(True)
            self._require_empty()
            done = programs.run(command, _TIMEOUT)
            if done and done.returncode not in _BEGUN:
                words = done.stderr.strip()[-200:] or "no message"
                raise BadInput(
                    f"shutdown_command exits with {done.returncode}: {words}"
                )
        except Exception as error:
            agent.expect_shutdown(False)
            if isinstance(error, BadInput):
                raise
            raise BadInput(f"it cannot begin its shutdown: {error}") from error
        self._executor.report(
            Kind.MAINTENANCE, "shuts itself down, as ordered", reason="host_shutdown"
        )

    def _require_empty(self) -> None:
        # The scheduler claims room before a build or any kind of move is sent here.
        consumers = allocations.consumers(self._manager)
        # This list has the guests that are stopped, and those that are not Nova's.
        if guests := self._manager.driver.list_instances():
            raise BadInput(f"its hypervisor has a guest: {min(guests)}")
        if consumers:
            raise BadInput(
                f"a server is on it or on its way: {min(consumers)} holds room on it"
            )
