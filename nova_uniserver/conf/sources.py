"""Options of the sources."""

from oslo_config import cfg

GROUP = "uniserver_sources"
OPTS: list[cfg.Opt] = []
