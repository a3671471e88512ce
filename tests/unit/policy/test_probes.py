"""What a silent host's replies mean, in clouds with different ways to libvirt."""

import pytest

from nova_uniserver.policy.recovery import probes
from nova_uniserver.policy.recovery.probes import Reply, Sign

LETTERS = {
    "a": Reply.ANSWER,
    "r": Reply.REFUSAL,
    "h": Reply.HANG,
    "-": Reply.NONE,
    "u": Reply.UNRESOLVED,
}
# A sound host's replies to the command, and on the ports of libvirt and SSH.
PLAIN_TCP, SASL, SSH, OWN_SCRIPT = "aar", "-aa", "rra", "arr"


def replies(letters):
    channels = (probes.COMMAND, "16509", "22")
    return dict(zip(channels, map(LETTERS.get, letters), strict=True))


@pytest.mark.parametrize(
    ("sound", "silent", "sign"),
    [
        *((sound, "h--", None) for sound in (PLAIN_TCP, SASL, SSH, OWN_SCRIPT, "rrr")),
        (PLAIN_TCP, PLAIN_TCP, Sign.HYPERVISOR),
        (PLAIN_TCP, "rrr", Sign.KERNEL),
        (PLAIN_TCP, "hhr", None),
        (SASL, SASL, Sign.PROGRAM),
        (SASL, "rra", Sign.PROGRAM),
        (SASL, "hha", Sign.PROGRAM),
        (SASL, "rrh", Sign.KERNEL),
        (SASL, "hhh", None),
        (SSH, SSH, Sign.PROGRAM),
        (SSH, "rrr", Sign.KERNEL),
        (SSH, "rrh", None),
        (OWN_SCRIPT, "-rr", Sign.KERNEL),
        (OWN_SCRIPT, "hrr", None),
        (SSH, "-uu", Sign.UNRESOLVED),
        ("auu", "-uu", None),
        ("h--", "h--", Sign.CUT_OFF),
        ("h--", "rrr", Sign.KERNEL),
    ],
)
def test_a_sign_of_life(sound, silent, sign):
    assert probes.sign_of_life(replies(silent), [replies(sound)] * 2) is sign


def test_without_witnesses_any_refusal_counts():
    assert probes.sign_of_life(replies("hhr"), []) is Sign.KERNEL
    assert probes.sign_of_life(replies("h--"), []) is None


def with_second(letters):
    first, second = letters.split()
    return replies(first) | {f"{probes.SECOND}22": LETTERS[second]}


@pytest.mark.parametrize(
    ("sound", "silent", "sign"),
    [
        ("rra a", "h-- a", Sign.SECOND_ADDRESS),
        ("rra a", "h-- r", Sign.KERNEL),
        ("aar r", "h-- r", Sign.KERNEL),
        ("aar r", "hhr r", None),
        ("rra a", "rra a", Sign.PROGRAM),
        ("rra a", "h-- -", None),
        ("rra a", "rrh h", None),
        ("rra a", "h-- u", Sign.SECOND_UNREACHABLE),
        ("rra -", "h-- -", Sign.SECOND_UNREACHABLE),
        ("h-- a", "h-- -", Sign.CUT_OFF),
    ],
)
def test_a_sign_of_life_with_a_second_address(sound, silent, sign):
    assert probes.sign_of_life(with_second(silent), [with_second(sound)]) is sign
