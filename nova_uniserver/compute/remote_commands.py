"""Answers the commands that come through the compute API.

Before a command that changes anything, an admin asks for a ticket. It is good for one
command of that user, for a short time, and only in this process. So a request that is
repeated, or has waited in a queue, does nothing. Neither does a request ID that a
tenant has chosen and another service has passed on with its own login.
"""

import json
import secrets
import threading
from collections.abc import Callable
from typing import Any

from nova_uniserver import clock
from nova_uniserver.cloud.host_commands import ANSWER, Command, Verb
from nova_uniserver.compute.admin_socket import Message
from nova_uniserver.compute.overrides import ServerOverrides
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting import events

#: Seconds. A ticket expires before Nova stops waiting for the host's answer.
TICKET_LIFETIME = 30.0


class RemoteCommands:
    def __init__(self, overrides: ServerOverrides) -> None:
        self._overrides, self._lock = overrides, threading.Lock()
        #: When each ticket expires, by its user and number.
        self._tickets: dict[tuple[str, int], float] = {}
        #: Takes the commands of the host's own socket, once the service has started.
        self.local: Callable[[Message], Message] | None = None

    def answer(self, context: Any, server: str | None = None) -> str | None:
        """Carry out the request's command and return the answer, if it has one."""
        command = Command.from_request_id(getattr(context, "global_request_id", None))
        if command is None:
            return None
        try:
            answer: Message = {"result": self._run(context, command, server)}
        except BadInput as error:
            answer = {"error": str(error)}
        return json.dumps({ANSWER: answer})

    def _run(self, context: Any, command: Command, server: str | None) -> Message:
        if self.local is None:
            raise BadInput("its service is still starting")
        # Nova's policy for hypervisors has let the caller in.
        if command.verb == Verb.EXPLAIN and server is None:
            return self.local({"command": "explain"})
        # The policy for readers sets is_admin too.
        if not (context.is_admin and "admin" in map(str.lower, context.roles)):
            raise BadInput("only a user with the admin role may change anything")
        if command.verb == Verb.TICKET:
            return {"ticket": self._issue(context.user_id)}
        self._redeem(context.user_id, command.ticket)
        events.LOG.info("User %s sends %s", context.user_id, command)
        if command.verb == Verb.OVERRIDE and server:
            self._overrides.change(context, server, command.changes)
            return {}
        return self.local(_message(command))

    def _issue(self, user: str) -> int:
        ticket, now = secrets.randbits(64), clock.monotonic()
        with self._lock:
            self._tickets = {k: end for k, end in self._tickets.items() if end > now}
            self._tickets[user, ticket] = now + TICKET_LIFETIME
        return ticket

    def _redeem(self, user: str, ticket: int) -> None:
        with self._lock:
            expires = self._tickets.pop((user, ticket), None)
        if expires is None or expires <= clock.monotonic():
            raise BadInput("the command has come too late, or for the second time")


def _message(command: Command) -> Message:
    """Return the command as the host's socket would have received it."""
    drill = {"command": "drill", "seconds": float(command.argument)}
    extend = {"command": "extend", "seconds": float(command.argument)}
    messages: dict[int, Message] = {
        Verb.RESET: {"command": "reset"},
        Verb.DRILL_UNRELIABLE: drill | {"state": State.UNRELIABLE.value},
        Verb.DRILL_UNAVAILABLE: drill | {"state": State.UNAVAILABLE.value},
        Verb.END_DRILL: {"command": "end drill"},
        Verb.SHUT_DOWN: {"command": "shut down"},
        Verb.EXTEND_MARGINS: extend,
        Verb.EXTEND_REGARDLESS: extend | {"regardless": True},
        Verb.NOMINAL_MARGINS: {"command": "nominal"},
    }
    return messages.get(command.verb, {})
