"""unstack.sh and clean.sh take back what the plug-in did, and nothing else."""

import pytest

from tests.unit.devstack.node import CONTROLLER, Node


@pytest.mark.parametrize(
    ("phase", "driver", "units"),
    [
        ("unstack", "fake", ["n-cpu-1", "n-cpu-2", "n-sch", "uniserver-recovery"]),
        ("clean", "libvirt", ["n-cpu", "n-sch", "uniserver-recovery"]),
    ],
)
def test_the_node_is_left_as_stock_devstack_makes_it(
    node: Node, phase: str, driver: str, units: list[str]
) -> None:
    node.env |= {
        "VIRT_DRIVER": driver,
        "NUMBER_FAKE_NOVA_COMPUTE": "2",
        "UNISERVER_INJECTOR": "empty",
        "ENABLED_SERVICES": f"{CONTROLLER},n-cpu,tempest",
    }
    node.run("start_nova")
    stock = {name: sorted(text.split("\n")) for name, text in node.files().items()}
    node.run("stack")

    node.run(f"run_phase {phase}")

    left = {name: sorted(text.split("\n")) for name, text in node.files().items()}
    assert left == stock
    assert not list(node.root.rglob("*uniserver*"))
    assert not list(node.root.glob("systemd/*.d"))
    assert sorted(node.calls("stop_process")) == units


def test_a_recovery_service_that_was_disabled_since_is_stopped(node: Node) -> None:
    node.env["ENABLED_SERVICES"] = CONTROLLER
    node.run("stack")
    node.env["DISABLED_SERVICES"] = "uniserver-recovery"

    node.run("run_phase unstack; run_phase clean")

    assert node.calls("stop_process") == ["n-sch", "uniserver-recovery"]
    assert not list(node.root.glob("systemd/*recovery*"))


def test_a_node_that_was_never_stacked(node: Node) -> None:
    for path in node.root.glob("etc/*"):
        path.unlink()
    before = node.files()

    assert "\nWARNING" not in node.run("run_phase unstack; run_phase clean").stderr
    assert node.files() == before


def test_what_others_set_is_kept(node: Node) -> None:
    node.env["ENABLED_SERVICES"] = CONTROLLER
    node.run("""
        iniset "$NOVA_CONF" filter_scheduler weight_classes their.Weigher
        iniset "$NOVA_CONF" filter_scheduler available_filters their.Filter
        stack
        iniset "$NOVA_CONF" written_last option 1
        touch "$SYSTEMD_DIR/devstack@n-sch.service.d/theirs.conf"
        run_phase unstack
    """)

    nova = node.ini("nova.conf")
    assert nova["filter_scheduler"]["weight_classes"] == ["their.Weigher"]
    assert nova["filter_scheduler"]["available_filters"] == ["their.Filter"]
    assert nova["written_last"] == {"option": ["1"]}
    assert [path.name for path in node.root.glob("systemd/*.d/*")] == ["theirs.conf"]


def test_a_compute_only_node_is_stock_again(compute_node: Node) -> None:
    said = compute_node.run("stack; run_phase unstack").stderr

    assert "\nWARNING" not in said
    assert compute_node.command("n-cpu")[0].endswith("/nova-compute")
    assert "uniserver" not in compute_node.files()["etc/nova-cpu.conf"]
