"""Who gets the password, and what it allows."""

import stat

from nova_uniserver.conf import auth
from tests.unit.devstack.keystone import PASSWORD
from tests.unit.devstack.node import CONTROLLER, Node


def test_the_controllers_services_log_in_and_the_host_has_no_login(node: Node) -> None:
    trace = node.run("stack")

    assert "uniserver_auth" not in node.ini("nova-cpu.conf")
    for unit in ("n-sch", "uniserver-recovery"):
        assert auth.access(node.options(unit)).session.get_user_id() == "u1"

    # The part that neither the shell nor oslo.config would write in another way.
    telltale = PASSWORD.split("*")[-1]
    (holder,) = [name for name, text in node.files().items() if telltale in text]
    assert holder == "etc/nova-uniserver-scheduler.conf"
    assert stat.S_IMODE((node.root / holder).stat().st_mode) == 0o600
    assert "\n+" in trace.stderr
    assert telltale not in trace.stdout + trace.stderr


def test_the_user_is_an_admin_but_no_service(node: Node) -> None:
    node.env["ENABLED_SERVICES"] = CONTROLLER
    node.run("stack")

    assert node.calls("user") == [f"uniserver {PASSWORD} Default"]
    assert node.calls("role") == ["admin uniserver service Default Default"]


def test_a_compute_node_stacks_without_keystone_or_its_password(
    compute_node: Node,
) -> None:
    compute_node.env |= {"KEYSTONE_SERVICE_URI": "", "SERVICE_PASSWORD": ""}
    compute_node.run("stack")

    assert compute_node.command("n-cpu")[0].endswith("/nova-uniserver-compute")
    assert "uniserver_auth" not in "".join(compute_node.files().values())


def test_no_apis_keystone_settings_change(node: Node) -> None:
    def settings() -> list[object]:
        apis = ("nova", "placement", "neutron", "glance", "cinder")
        return [node.ini(f"{api}.conf")["keystone_authtoken"] for api in apis]

    before = settings()
    node.run("stack")

    assert settings() == before


def test_a_devstack_with_tls_gives_its_ca(node: Node) -> None:
    node.env["ENABLED_SERVICES"] = CONTROLLER
    bundle = node.root / "data/ca-bundle.pem"
    bundle.touch()
    node.run("stack")

    assert node.options("n-sch").uniserver_auth.cafile == str(bundle)
