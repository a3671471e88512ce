"""Options for hosts that lose their storage."""

from oslo_config import cfg

GROUP = "uniserver_storage"
OPTS: list[cfg.Opt] = []
