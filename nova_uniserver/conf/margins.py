"""Options for a host's voltage margins."""

import dataclasses
from collections.abc import Mapping, Sequence

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, from_group, number, words
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.health.margins import Margins, MarginSettings

GROUP = "uniserver_margins"
GOVERNED = "governed"
OPTS = [
    cfg.StrOpt(
        "driver",
        default="static",
        choices=["static", "command"],
        help="static only states the mode, and changes no voltage. command sets it "
        "with the commands below, none of which a shell runs.",
    ),
    cfg.StrOpt(
        "mode",
        default=Margins.NOMINAL.value,
        choices=[*(each.value for each in Margins), GOVERNED],
        help="The margins at which this host runs, with the command driver only while "
        "it is Reliable: nominal, or extended (below the vendor's voltage guardband). "
        "With governed, which needs the command driver, the recovery service chooses.",
    ),
    cfg.StrOpt("nominal_command", help="Switches to nominal margins."),
    cfg.StrOpt("extended_command", help="Switches to extended margins."),
    cfg.StrOpt(
        "read_command", help="Prints the margins in force: nominal or extended."
    ),
    number("timeout", 30, (0.01, 3600), "Seconds after which a command is killed."),
    number(
        "read_interval",
        300,
        (0.01, 86400),
        "Seconds between two readings of the margins, which others may change.",
    ),
    number(
        "retry_interval", 10, (0.01, 86400), "Seconds before a failure is tried again."
    ),
    cfg.StrOpt(
        "progress_file",
        default="/var/lib/nova-uniserver/margins.json",
        help="The results of margins characterize, with this host's time validated.",
    ),
    cfg.BoolOpt(
        "return_to_extended",
        default=False,
        help="Go back to extended margins once the host is Reliable again. It has "
        "no effect on a governed host.",
    ),
    number(
        "hold_time",
        MarginSettings.hold_time,
        (0, DAY),
        "Seconds for which a governed host stays at nominal margins after each switch "
        "back.",
    ),
    number(
        "setback_time",
        MarginSettings.setback_time,
        (0, 365 * DAY),
        "Seconds for which a governed host stays at nominal margins once it is "
        "Reliable again, after errors or a crash at extended margins. The time doubles "
        "with each such setback.",
    ),
]


@dataclasses.dataclass(frozen=True)
class Commands:
    switch: Mapping[Margins, Sequence[str]]
    read: Sequence[str]
    timeout: float
    read_interval: float
    retry_interval: float


def settings(conf: cfg.ConfigOpts) -> MarginSettings:
    group = conf[GROUP]
    governed = group.mode == GOVERNED
    mode = Margins.NOMINAL if governed else Margins(group.mode)
    return from_group(MarginSettings, group, mode=mode, governed=governed)


def commands(conf: cfg.ConfigOpts) -> Commands | None:
    """Return the commands that read and set margins, or None for the static driver."""
    group = conf[GROUP]

    def command(name: str) -> Sequence[str]:
        if found := words(conf, GROUP, f"{name}_command"):
            return found
        raise BadInput(f"[{GROUP}] {name}_command: the command driver needs it")

    if group.driver == "static":
        if group.mode == GOVERNED:
            raise BadInput(f"[{GROUP}] mode: {GOVERNED} needs driver = command")
        return None
    switch = {each: command(each) for each in Margins}
    return from_group(Commands, group, switch=switch, read=command("read"))
