"""Options for a host's voltage margins."""

from oslo_config import cfg

from nova_uniserver.policy.margins import Margins

GROUP = "uniserver_margins"
OPTS = [
    cfg.StrOpt(
        "mode",
        default=Margins.NOMINAL.value,
        choices=[each.value for each in Margins],
        help="The margins at which this host runs: nominal, or extended (below the "
        "vendor's voltage guardband). This is a statement: it changes no voltage.",
    ),
]


def mode(conf: cfg.ConfigOpts) -> Margins:
    return Margins(conf[GROUP].mode)
