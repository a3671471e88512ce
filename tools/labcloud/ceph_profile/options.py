"""The options by which the services differ in the Ceph profile."""

from tools.labcloud.ceph_profile import ceph, network
from tools.labcloud.plan import (
    BIN,
    CONTROL_ADDRESS,
    ETC,
    Options,
    Plan,
    login,
    queue,
)

_CEPH_CONF = "/etc/ceph/ceph.conf"

GLANCE: Options = {
    # Nova and Cinder clone an image only if they are told where it is.
    "DEFAULT": {
        "enabled_backends": "rbd:rbd",
        "show_image_direct_url": True,
        "show_multiple_locations": True,
    },
    "glance_store": {"default_backend": "rbd"},
    "rbd": {
        "rbd_store_pool": ceph.IMAGES,
        "rbd_store_user": "glance",
        "rbd_store_ceph_conf": _CEPH_CONF,
    },
}


def neutron(plan: Plan) -> Options:
    return {
        "DEFAULT": {
            "notify_nova_on_port_status_changes": True,
            "notify_nova_on_port_data_changes": True,
            "enable_traditional_dhcp": False,
            "rpc_workers": 1,
            "rpc_state_report_workers": 0,
            "state_path": "/run/neutron",
        },
        "nova": {**login(plan, "nova"), "endpoint_type": "internal"},
        "ml2": {
            "type_drivers": "flat,vlan",
            "project_network_types": "vlan",
            "mechanism_drivers": "openvswitch",
            "extension_drivers": "port_security",
        },
        "ml2_type_vlan": {"network_vlan_ranges": f"{network.PHYSICAL_NETWORK}:100:999"},
    }


def cinder(plan: Plan) -> Options:
    return {
        "DEFAULT": {
            "transport_url": queue(plan, "top"),
            "my_ip": CONTROL_ADDRESS,
            "state_path": "/run/cinder",
            "api_paste_config": ETC / "cinder/api-paste.ini",
            "resource_query_filters_file": ETC / "cinder/resource_filters.json",
            "rootwrap_config": ETC / "cinder/rootwrap.conf",
            "enabled_backends": "ceph",
            "glance_catalog_info": "image:glance:internalURL",
            "quota_volumes": -1,
        },
        "ceph": {
            "volume_driver": "cinder.volume.drivers.rbd.RBDDriver",
            "rbd_pool": ceph.VOLUMES,
            "rbd_user": ceph.USER,
            "rbd_ceph_conf": _CEPH_CONF,
            "rbd_secret_uuid": ceph.SECRET,
        },
        "nova": {**login(plan, "nova"), "interface": "internal"},
        "service_user": {"send_service_user_token": True, **login(plan, "nova")},
        "key_manager": _key_manager(plan, "cinder"),
    }


def nova(plan: Plan) -> Options:
    """Return the options of all of Nova's services."""
    return {
        # The Linux guest shuts down when it is asked to.
        "DEFAULT": {"shutdown_timeout": 60},
        "cinder": {**login(plan, "nova"), "catalog_info": "volumev3::internalURL"},
        "key_manager": _key_manager(plan, "nova"),
    }


def compute() -> Options:
    helper = {"helper_command": BIN / "privsep-helper"}
    return {
        "libvirt": {
            "images_type": "rbd",
            "images_rbd_pool": ceph.DISKS,
            "images_rbd_ceph_conf": _CEPH_CONF,
            "rbd_user": ceph.USER,
            "rbd_secret_uuid": ceph.SECRET,
            "disk_cachemodes": "network=writeback",
            "live_migration_scheme": "ssh",
        },
        "vif_plug_ovs_privileged": helper,
        "os_vif_ovs": {"isolate_vif": True},
    }


def volume_key(plan: Plan) -> str:
    """Return the one key of all encrypted volumes, since the lab has no Barbican."""
    return plan.secret("volumes") * 2


def _key_manager(plan: Plan, project: str) -> dict[str, str]:
    backend = f"{project}.keymgr.conf_key_mgr.ConfKeyManager"
    return {"backend": backend, "fixed_key": volume_key(plan)}
