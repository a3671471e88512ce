"""Options for reading the event log of the host's own BMC."""

import dataclasses
from collections.abc import Collection, Sequence
from urllib import parse

from oslo_config import cfg, types

from nova_uniserver.conf.types import DAY, number, words
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.errors import Component

IPMITOOL = ("sudo", "-n", "ipmitool")

GROUP = "uniserver_bmc"
OPTS = [
    number("interval", 300, (0.01, DAY), "Seconds between two polls of the BMC's log."),
    cfg.StrOpt(
        "ipmitool_command",
        default=" ".join(IPMITOOL),
        # It can have a password among its arguments, as redfish_url can by mistake.
        secret=True,
        help="Runs ipmitool with the right to open the BMC's device. No shell runs it.",
    ),
    cfg.ListOpt(
        "watches",
        default=[],
        item_type=types.String(choices=["memory", "cpu", "pcie"]),
        help="The components whose corrected errors you know this server's firmware to "
        "log. Any other counts as watched only once the log has shown its errors.",
    ),
    cfg.StrOpt(
        "redfish_url",
        secret=True,
        help="The Redfish log service to read instead of IPMI, such as "
        "https://bmc7/redfish/v1/Managers/iDRAC.Embedded.1/LogServices/Sel.",
    ),
    cfg.StrOpt("redfish_username", help="A user of the BMC who may only read."),
    cfg.StrOpt("redfish_password", secret=True, help="That user's password."),
    cfg.StrOpt(
        "redfish_cafile",
        help="The PEM file that verifies the BMC's certificate. Unset, the usual "
        "authorities do.",
    ),
    cfg.BoolOpt(
        "redfish_insecure",
        default=False,
        help="Do not verify the BMC's certificate. Whoever can answer at the BMC's "
        "address then gets the password.",
    ),
]


@dataclasses.dataclass(frozen=True)
class RedfishSettings:
    url: str
    username: str
    password: str = dataclasses.field(repr=False)
    #: As requests takes it: whether to verify the certificate, or with which file.
    verify: bool | str = True
    #: Where a message sends the operator if the login or the certificate is refused.
    login_place: str = f"[{GROUP}]"
    tls_place: str = f"[{GROUP}] redfish_cafile"


@dataclasses.dataclass(frozen=True)
class BmcSettings:
    interval: float = 300
    ipmitool_command: Sequence[str] = IPMITOOL
    watches: Collection[Component] = ()
    redfish: RedfishSettings | None = None


def settings(conf: cfg.ConfigOpts) -> BmcSettings:
    group = conf[GROUP]
    if not (command := words(conf, GROUP, "ipmitool_command")):
        raise BadInput(f"[{GROUP}] ipmitool_command: must not be empty")
    watches = tuple(map(Component, group.watches))
    redfish = _redfish(conf) if group.redfish_url else None
    return BmcSettings(group.interval, command, watches, redfish)


def _redfish(conf: cfg.ConfigOpts) -> RedfishSettings:
    group = conf[GROUP]
    # No message repeats the address, which may have a password in it.
    if not _is_log_service(group.redfish_url):
        raise BadInput(
            f"[{GROUP}] redfish_url: must be https://HOST/redfish/v1/.../LogServices/"
            "NAME, without a login"
        )
    for name in ("redfish_username", "redfish_password"):
        if not group[name]:
            raise BadInput(f"[{GROUP}] {name}: must be set, since redfish_url is")
    return RedfishSettings(
        group.redfish_url.rstrip("/").removesuffix("/Entries"),
        group.redfish_username,
        group.redfish_password,
        not group.redfish_insecure and (group.redfish_cafile or True),
    )


def _is_log_service(url: str) -> bool:
    try:
        parts = parse.urlsplit(url)
        addressed = bool(parts.hostname) and parts.port != 0 and "@" not in url
    except ValueError:
        return False
    return addressed and parts.scheme == "https" and "/LogServices/" in parts.path
