"""Options of the notices to tenants."""

from oslo_config import cfg

from nova_uniserver.conf.types import DAY, from_group, whole
from nova_uniserver.policy.notices import NoticeSettings

GROUP = "uniserver_notices"
OPTS = [
    whole(
        "max_seconds",
        300,
        (0, DAY),
        "The most time that a flavor's uniserver:notice_seconds gives a server before "
        "its migration or its eviction. For an eviction it is cut to a third of 80% "
        "of long_rpc_timeout. With 0, notices are written and nothing waits.",
    ),
]


def settings(conf: cfg.ConfigOpts) -> NoticeSettings:
    return from_group(NoticeSettings, conf[GROUP])
