"""What the replies to a probe say about a silent host."""

import enum
from collections.abc import Mapping, Sequence

from nova_uniserver.policy.reasons import Reason

#: The channel of probe_command. The others are named for their TCP ports.
COMMAND = "probe_command"


class Reply(enum.Enum):
    ANSWER = enum.auto()
    #: The host's kernel has refused the connection.
    REFUSAL = enum.auto()
    #: The connection was accepted, or the command began, but no answer came in time.
    HANG = enum.auto()
    #: The host's name has no address, so nothing was sent.
    UNRESOLVED = enum.auto()
    NONE = enum.auto()


#: One host's replies, by channel.
Replies = Mapping[str, Reply]


class Sign(enum.Enum):
    """A reason to think that a silent host may be alive."""

    HYPERVISOR = Reason(
        "hypervisor_answers",
        "its hypervisor still answers, so only its compute service is gone",
    )
    PROGRAM = Reason(
        "host_answers", "it still answers on the network, so its guests may be running"
    )
    KERNEL = Reason(
        "kernel_runs",
        "it refuses connections, so its kernel runs and its guests may be running",
    )
    UNRESOLVED = Reason(
        "name_unresolved", "its name does not resolve, so it cannot be probed"
    )
    CUT_OFF = Reason(
        "probe_cut_off",
        "sound hosts do not answer either, so this service is cut off or "
        "probe_command is wrong",
    )


def responds(replies: Replies) -> bool:
    """Return whether the host's kernel or one of its programs has replied."""
    return bool({Reply.ANSWER, Reply.REFUSAL} & set(replies.values()))


def sign_of_life(host: Replies, witnesses: Sequence[Replies]) -> Sign | None:
    """Return why the host may be alive, or None if it is dead or hangs.

    Witnesses are hosts with a heartbeat. They show on which channels a sound host
    answers. A host that hangs on those, and refuses only the others, is not sound.
    """
    if host.get(COMMAND) is Reply.ANSWER:
        return Sign.HYPERVISOR
    if Reply.ANSWER in host.values():
        return Sign.PROGRAM
    usual = {
        reply
        for channel, reply in host.items()
        if any(each[channel] is Reply.ANSWER for each in witnesses)
    }
    hangs = Reply.HANG in usual and Reply.REFUSAL not in usual
    if Reply.REFUSAL in host.values() and not hangs:
        return Sign.KERNEL
    if witnesses and not any(map(responds, witnesses)):
        return Sign.CUT_OFF
    # If no host's name resolves, probe_command has its own way to them.
    unresolved = [Reply.UNRESOLVED in each.values() for each in (host, *witnesses)]
    if unresolved[0] and not all(unresolved):
        return Sign.UNRESOLVED
    return None
