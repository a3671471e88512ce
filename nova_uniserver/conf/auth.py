"""The login of the schedulers and the recovery service. A compute host has none."""

import dataclasses
from typing import Any

from keystoneauth1 import exceptions, loading, session
from oslo_config import cfg

from nova_uniserver.conf.types import from_group
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.capabilities import Environment

# Without one, an API that hangs would stop a drain for good.
DEFAULT_TIMEOUT = 30

# The recovery service's loops share one session, and requests would keep only ten.
_CONNECTIONS = 64

GROUP = "uniserver_auth"
OPTS = [
    *loading.get_auth_common_conf_options(),
    *loading.get_session_conf_options(),
    cfg.StrOpt("region_name", help="The region whose endpoints are used."),
    cfg.StrOpt(
        "interface",
        default="internal",
        choices=["internal", "public", "admin"],
        help="Which of the catalog's endpoints are used. If it has no such "
        "endpoint, the public one is.",
    ),
    cfg.URIOpt(
        "compute_endpoint",
        schemes=["http", "https"],
        help="The compute API's URL, with /v2.1, in place of the catalog's.",
    ),
    cfg.URIOpt(
        "placement_endpoint",
        schemes=["http", "https"],
        help="The placement API's URL, in place of the catalog's.",
    ),
    cfg.URIOpt(
        "image_endpoint",
        schemes=["http", "https"],
        help="The image API's URL, in place of the catalog's.",
    ),
    cfg.BoolOpt(
        "reads_volume_keys",
        help="Whether this user may read the keys of other projects' encrypted "
        "volumes, which Barbican's default policy does not allow. Unless true, a "
        "server with such a volume is neither evicted nor cold-migrated, and one "
        "whose vTPM secret is its owner's is not cold-migrated. If false, "
        "a server with such a volume is not live-migrated or evacuated either.",
    ),
]


@dataclasses.dataclass(frozen=True)
class Access:
    session: session.Session
    region: str | None = None
    interface: str = "public"
    compute_endpoint: str | None = None
    placement_endpoint: str | None = None
    image_endpoint: str | None = None


def access(conf: cfg.ConfigOpts) -> Access:
    """Return a session that logs in at its first use, so Keystone may be down."""
    group = conf[GROUP]
    try:
        plugin = loading.load_auth_from_conf_options(conf, GROUP)
    except (exceptions.ClientException, cfg.Error) as error:
        raise BadInput(f"[{GROUP}]: {' '.join(str(error).split())}") from None
    if plugin is None:
        raise BadInput(
            f"[{GROUP}] auth_type: not set; the service needs Keystone credentials"
        )
    login = loading.load_session_from_conf_options(
        conf, GROUP, auth=plugin, timeout=group.timeout or DEFAULT_TIMEOUT
    )
    adapter: Any
    for adapter in login.session.adapters.values():
        adapter.init_poolmanager(_CONNECTIONS, _CONNECTIONS)
    return from_group(Access, group, session=login, region=group.region_name)


def environment(conf: cfg.ConfigOpts, verifies: bool | None = None) -> Environment:
    """Return what our user may do, beside a host that verifies images or does not."""
    return Environment(conf[GROUP].reads_volume_keys, verifies)


def verifies_images(conf: cfg.ConfigOpts) -> bool:
    """Return whether a Nova with these options refuses an image without a signature."""
    glance = conf.glance
    return bool(
        glance.verify_glance_signatures
        or (
            getattr(glance, "enable_certificate_validation", False)
            and glance.default_trusted_certificate_ids
        )
    )
