"""What the replies to a probe say about a silent host."""

import enum
from collections.abc import Mapping, Sequence

from nova_uniserver.policy.reasons import Reason

#: The channel of probe_command. The others are named for their TCP ports.
COMMAND = "probe_command"
#: Comes before the port in the name of a channel to the host's second address.
SECOND = "second:"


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
    SECOND_ADDRESS = Reason(
        "second_address_answers",
        "it responds at its second address, so only its management network is cut",
    )
    KERNEL = Reason(
        "kernel_runs",
        "it refuses connections, so its kernel runs and its guests may be running",
    )
    UNRESOLVED = Reason(
        "name_unresolved", "its name does not resolve, so it cannot be probed"
    )
    SECOND_UNREACHABLE = Reason(
        "second_address_failed",
        "its second_address does not resolve, or sound hosts do not respond at theirs",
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
    if answering := [each for each in host if host[each] is Reply.ANSWER]:
        only_second = all(each.startswith(SECOND) for each in answering)
        return Sign.SECOND_ADDRESS if only_second else Sign.PROGRAM
    first, *first_of_others = (_at(each, second=False) for each in (host, *witnesses))
    second, *second_of_others = (_at(each, second=True) for each in (host, *witnesses))
    usual = {
        reply
        for channel, reply in first.items()
        if any(each[channel] is Reply.ANSWER for each in witnesses)
    }
    hangs = Reply.HANG in usual and Reply.REFUSAL not in usual
    if Reply.REFUSAL in first.values() and not hangs:
        return Sign.KERNEL
    # probe_command also hangs on a network that is cut, so only the ports show a hang.
    ports = {reply for channel, reply in first.items() if channel != COMMAND}
    cut = not ports & {Reply.HANG, Reply.REFUSAL}
    if cut and responds(second) and Reply.HANG not in second.values():
        return Sign.KERNEL
    if witnesses and not any(map(responds, first_of_others)):
        return Sign.CUT_OFF
    # If no host's name resolves, probe_command has its own way to them.
    unresolved = [Reply.UNRESOLVED in e.values() for e in (first, *first_of_others)]
    if unresolved[0] and not all(unresolved):
        return Sign.UNRESOLVED
    # The second address protects the host only if it would have been reached.
    if Reply.UNRESOLVED in second.values():
        return Sign.SECOND_UNREACHABLE
    if second and witnesses and not any(map(responds, second_of_others)):
        return Sign.SECOND_UNREACHABLE
    return None


def _at(replies: Replies, *, second: bool) -> Replies:
    """Return the replies from the host's first address, or from its second."""
    return {k: v for k, v in replies.items() if k.startswith(SECOND) is second}
