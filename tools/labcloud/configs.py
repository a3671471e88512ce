"""The configuration of the services on the control node."""

from pathlib import Path
from typing import Any

from tools.labcloud.ceph_profile import options as ceph_options
from tools.labcloud.plan import (
    APIS,
    CONTROL,
    CONTROL_ADDRESS,
    ETC,
    HOME,
    Options,
    Plan,
    login,
    merged,
    queue,
    write_ini,
)

DIRECTORY = HOME / CONTROL / "etc"
DATABASES = (
    *("keystone", "glance", "neutron", "placement", "cinder"),
    *("nova_api", "cell0", "cell1"),
)
SCHEDULER_WORKERS = 2
SETTLE_TIME = 30
DEVICES = DIRECTORY / "fence-devices.ini"
#: The recovery services read it after nova.conf.
RECOVERY_OVERRIDES = DIRECTORY / "recovery-overrides.conf"
#: For Nova and placement alone. All services would read a policy.d beside their files.
POLICIES = DIRECTORY / "compute-policy.d"


def database(name: str) -> str:
    return f"mysql+pymysql://root@127.0.0.1/{name}?charset=utf8"


def database_group(name: str) -> dict[str, Any]:
    """Return [database] options with which a start without MariaDB fails quickly."""
    return {"connection": database(name), "retry_interval": 1}


def nova_common(plan: Plan, user: str) -> Options:
    common: Options = {
        "DEFAULT": {
            "report_interval": 5,
            # The counting guest never answers a request to shut down.
            "shutdown_timeout": 1,
            # With libvirt, Nova 34 waits all this time for a thread that never ends.
            "manager_shutdown_timeout": 2,
            # Nova says only at this level that a service has started.
            "default_log_levels": "nova.service=DEBUG,amqp=WARN,oslo.privsep=WARN",
        },
        "placement": login(plan, user),
        "neutron": login(plan, user),
        "service_user": {"send_service_user_token": True, **login(plan, user)},
        "oslo_concurrency": {"lock_path": "/run/lock"},
        "oslo_messaging_notifications": {"driver": "noop"},
        "uniserver_reporting": {"notifications": True, "metrics": True},
    }
    return merged(common, ceph_options.nova(plan) if plan.ceph else {})


def write_all(plan: Plan, options: Options) -> None:
    _write(
        "keystone",
        {
            "database": database_group("keystone"),
            "identity": {"password_hash_rounds": 4},
            "cache": {"enabled": True, "backend": "oslo_cache.dict"},
            "fernet_tokens": {"key_repository": "/run/fernet"},
            "fernet_receipts": {"key_repository": "/run/fernet"},
            "credential": {"key_repository": "/run/credential"},
            "token": {"expiration": 86400},
        },
    )
    _write(
        "glance-api",
        _api(plan, "glance", "glance"),
        {
            "DEFAULT": {"enabled_backends": "file:file"},
            "glance_store": {"default_backend": "file"},
            "file": {"filesystem_store_datadir": "/run/images"},
            "os_glance_staging_store": {"filesystem_store_datadir": "/run/staging"},
            "os_glance_tasks_store": {"filesystem_store_datadir": "/run/tasks"},
            "paste_deploy": {
                "flavor": "keystone",
                "config_file": ETC / "glance/glance-api-paste.ini",
            },
        },
        ceph_options.GLANCE if plan.ceph else {},
    )
    _write(
        "neutron",
        _api(plan, "neutron", "neutron"),
        {
            "DEFAULT": {
                "core_plugin": "ml2",
                "transport_url": queue(plan, "top"),
                "api_paste_config": ETC / "neutron/api-paste.ini",
                "notify_nova_on_port_status_changes": False,
                "notify_nova_on_port_data_changes": False,
            },
            "ml2": {"type_drivers": "local", "project_network_types": "local"},
        },
        ceph_options.neutron(plan) if plan.ceph else {},
    )
    if plan.ceph:
        _write("cinder", _api(plan, "cinder", "cinder"), ceph_options.cinder(plan))
    _write(
        "placement",
        _api(plan, "placement", "placement"),
        {"placement_database": database_group("placement")},
        {"oslo_policy": {"policy_dirs": POLICIES}},
    )
    _write_nova(plan, options)
    write_ini(RECOVERY_OVERRIDES)


def _write_nova(plan: Plan, options: Options) -> None:
    common = nova_common(plan, "nova")
    own: Options = {
        "DEFAULT": {"my_ip": CONTROL_ADDRESS, "state_path": "/run/nova"},
        "conductor": {"workers": 1},
    }
    top: Options = {
        "DEFAULT": {
            "transport_url": queue(plan, "top"),
            "allow_resize_to_same_host": True,
        },
        "api_database": database_group("nova_api"),
        "wsgi": {"api_paste_config": ETC / "nova/api-paste.ini"},
        "oslo_policy": {"policy_dirs": POLICIES},
        "scheduler": {"workers": SCHEDULER_WORKERS},
        # In the split layout hosts cannot reach the scheduler.
        "filter_scheduler": {"track_instance_changes": False},
        "uniserver_auth": login(plan, "uniserver"),
        "uniserver_recovery": {
            "interval": 3,
            "restore_delay": 3,
            "coordination_url": "redis://127.0.0.1:6379?timeout=6",
        },
        "uniserver_fencing": {
            "devices_file": DEVICES,
            "settle_time": SETTLE_TIME,
            # The lab's hosts are killed far more often than real ones die.
            "max_fences_per_hour": 1000,
            # A fake host has no hypervisor to ask.
            **({"probe_command": ""} if plan.fake else {}),
        },
    }
    _write("nova", _api(plan, "nova-api", "cell0"), common, own, top, options)
    cell: Options = {
        "DEFAULT": {"transport_url": queue(plan, "cell1")},
        "database": database_group("cell1"),
    }
    _write("nova-cell1", common, own, options, cell)


def _api(plan: Plan, api: str, schema: str) -> Options:
    return {
        "database": database_group(schema),
        "oslo_concurrency": {"lock_path": "/run/lock"},
        "keystone_authtoken": {
            **login(plan, "nova"),
            "www_authenticate_uri": plan.url("keystone", inside=False),
            # So that the APIs notice when Keystone is down.
            "token_cache_time": 2,
            "service_token_roles_required": True,
            # Without it, an API refuses the credential of a released host.
            **({"service_type": APIS[api][0]} if plan.release else {}),
        },
    }


def path(name: str) -> Path:
    return DIRECTORY / f"{name}.conf"


def _write(name: str, *layers: Options) -> None:
    write_ini(path(name), *layers)
