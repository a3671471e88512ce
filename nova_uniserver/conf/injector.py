"""Options of the injector."""

from oslo_config import cfg

GROUP = "uniserver_injector"
OPTS: list[cfg.Opt] = []
