"""Options for restarting guests that crash or hang."""

from oslo_config import cfg

GROUP = "uniserver_guests"
OPTS: list[cfg.Opt] = []
