"""Options for retiring pages of memory."""

from oslo_config import cfg

from nova_uniserver.conf.types import whole

GROUP = "uniserver_pages"
OPTS = [
    whole(
        "max_pages",
        64,
        (0, 1024),
        "The most pages of memory that a host takes out of use. If one more is due, "
        "the host becomes Unreliable. With 0 it retires none.",
    ),
    cfg.BoolOpt(
        "stand_back",
        default=True,
        help="Retire no page while rasdaemon, mcelog or the kernel's RAS_CEC is set "
        "to retire pages. If false, the host retires pages beside them.",
    ),
]
