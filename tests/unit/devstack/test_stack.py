"""What stack.sh leaves behind, on each kind of node."""

import pytest

from nova_uniserver.conf import injector
from nova_uniserver.sources.values import ValuesFile
from tests.unit.devstack.node import CHECKOUT, CONTROLLER, Node


def test_a_single_node_needs_no_setting(node: Node) -> None:
    node.run("stack")

    etc = node.root / "etc"
    assert node.command("n-cpu") == [
        f"{node.bin}/nova-uniserver-compute",
        *("--config-file", f"{etc}/nova-cpu.conf"),
    ]
    assert node.command("n-sch") == [
        f"{node.bin}/nova-uniserver-scheduler",
        *("--config-file", f"{etc}/nova.conf"),
        *("--config-file", f"{etc}/nova-uniserver-scheduler.conf"),
    ]
    host = node.options("n-cpu")
    assert not host.uniserver.dry_run
    assert host.uniserver_margins.mode == "nominal"
    assert injector.settings(host) is None
    assert node.calls("async_wait") == ["configure_neutron_nova"]


def test_a_controller_without_a_host_gets_the_filter(node: Node) -> None:
    node.env["ENABLED_SERVICES"] = CONTROLLER
    node.run("stack")

    scheduler = node.ini("nova.conf")["filter_scheduler"]
    assert scheduler["enabled_filters"] == [
        "ComputeFilter,SameHostFilter,UniServerFilter"
    ]
    assert sorted(scheduler["available_filters"]) == [
        "nova.scheduler.filters.all_filters",
        "nova_uniserver.scheduler.filter.UniServerFilter",
    ]
    assert scheduler["weight_classes"] == [
        "nova.scheduler.weights.all_weighers,"
        "nova_uniserver.scheduler.weigher.UniServerWeigher"
    ]
    assert not list(node.root.glob("systemd/*n-cpu*"))


def test_a_compute_only_node_gets_nothing_of_a_controller(compute_node: Node) -> None:
    compute_node.run("stack")

    assert compute_node.command("n-cpu")[0].endswith("/nova-uniserver-compute")
    assert not compute_node.calls("user")
    assert not compute_node.calls("run_process")
    assert not [name for name in compute_node.files() if "sch" in name]
    assert "UniServerFilter" not in compute_node.files()["etc/nova.conf"]


@pytest.mark.parametrize("services", [CONTROLLER, f"{CONTROLLER},n-cpu"])
def test_the_recovery_service_runs_with_the_schedulers_files(
    node: Node, services: str
) -> None:
    node.env["ENABLED_SERVICES"] = services
    node.run("stack")

    assert node.calls("run_process") == ["uniserver-recovery"]
    assert node.command("uniserver-recovery") == [
        f"{node.bin}/nova-uniserver-recovery",
        *node.command("n-sch")[1:],
    ]


def test_fencing_and_a_standby_are_a_setting_each(node: Node, tmp_path) -> None:
    devices, url = tmp_path / "devices", "redis://192.0.2.1:6379?timeout=10"
    node.env |= {
        "UNISERVER_FENCE_DEVICES": str(devices),
        "UNISERVER_COORDINATION_URL": url,
    }
    assert "UNISERVER_FENCE_DEVICES" in node.refusal("run_phase stack pre-install")
    devices.touch()
    node.run("stack")

    options = node.options("uniserver-recovery")
    assert options.uniserver_fencing.devices_file == str(devices)
    assert options.uniserver_recovery.coordination_url == url
    assert node.calls("install_package") == ["fence-agents libvirt-clients"]


def test_a_password_in_the_coordination_url_arrives_whole_and_is_not_logged(
    node: Node,
) -> None:
    url = "redis://:pa$word-telltale@192.0.2.1:6379?timeout=10&db=1"
    node.env["UNISERVER_COORDINATION_URL"] = url
    trace = node.run("stack")

    assert "telltale" not in trace.stdout + trace.stderr
    assert node.options("uniserver-recovery").uniserver_recovery.coordination_url == url


def test_the_recovery_service_waits_for_the_apis_and_local_conf(node: Node) -> None:
    node.run("for p in pre-install install post-config; do run_phase stack $p; done")

    assert not node.calls("run_process")


def test_a_second_controller_can_do_without_the_recovery_service(node: Node) -> None:
    node.env["DISABLED_SERVICES"] = "uniserver-recovery"

    assert "\nWARNING uniserver-recovery is disabled" in node.run("stack").stderr
    assert node.command("n-sch")[0].endswith("/nova-uniserver-scheduler")
    assert not node.calls("run_process")


def test_the_recovery_service_never_runs_without_the_schedulers_login(
    compute_node: Node,
) -> None:
    compute_node.env["ENABLED_SERVICES"] += ",uniserver-recovery"
    compute_node.run("stack")

    assert not compute_node.calls("run_process")


def test_an_ironic_compute_stays_stock(node: Node) -> None:
    node.env["VIRT_DRIVER"] = "ironic"

    assert "\nWARNING n-cpu stays stock" in node.run("stack").stderr
    assert node.command("n-cpu")[0].endswith("/nova-compute")
    assert node.command("n-sch")[0].endswith("/nova-uniserver-scheduler")


def test_each_fake_host_has_its_own_unit_state_and_values(node: Node) -> None:
    node.env |= {
        "VIRT_DRIVER": "fake",
        "NUMBER_FAKE_NOVA_COMPUTE": "2",
        "UNISERVER_INJECTOR": "weibull",
        "UNISERVER_WEIBULL_COUNT": "50",
    }
    node.run("stack")

    values = []
    for number in (1, 2):
        command = node.command(f"n-cpu-{number}")
        assert command[0].endswith("/nova-uniserver-compute")
        assert command[-1].endswith(f"/nova-fake.conf-{number}")
        assert (node.root / f"data/nova/alpha{number}/uniserver").is_dir()
        settings = injector.settings(node.options(f"n-cpu-{number}"))
        assert settings
        assert node.options(f"n-cpu-{number}").uniserver_sources.enabled == []
        file = ValuesFile(settings.values_file)
        file.refresh()
        assert len(file.values) == 50
        values.append(file.values)
    assert values[0] != values[1]


def test_a_dry_run_at_extended_margins(node: Node) -> None:
    node.env |= {"UNISERVER_DRY_RUN": "yes", "UNISERVER_MARGINS": "extended"}
    node.run("stack")

    assert node.options("n-sch").uniserver.dry_run
    assert node.options("uniserver-recovery").uniserver.dry_run
    assert node.options("n-cpu").uniserver.dry_run
    assert node.options("n-cpu").uniserver_margins.mode == "extended"


@pytest.mark.parametrize("in_venv", [True, False])
def test_the_package_goes_where_nova_is(node: Node, in_venv: bool) -> None:
    node.env["GLOBAL_VENV"] = str(in_venv)
    node.run("run_phase stack install; run_phase clean")

    place = node.bin.parent if in_venv else "system"
    assert node.calls("setup_develop") == [f"{CHECKOUT} in {place}"]
    assert node.calls("pip_uninstall") == [f"nova-uniserver in {place}"]


def test_stacking_twice_changes_nothing(node: Node) -> None:
    def lines() -> dict[str, list[str]]:
        return {name: sorted(text.split("\n")) for name, text in node.files().items()}

    node.env["UNISERVER_INJECTOR"] = "empty"
    node.env["ENABLED_SERVICES"] += ",tempest"
    node.run("stack")
    before = lines()
    node.run("stack")

    assert lines() == before


def test_a_devstack_that_gives_other_arguments_is_not_ignored(node: Node) -> None:
    node.env["ENABLED_SERVICES"] = CONTROLLER

    assert "nova-scheduler --new'" in node.refusal(
        "stack; write_unit n-sch 'nova-scheduler --new'; run_phase stack extra"
    )


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("UNISERVER_DRY_RUN", "Ture"),
        ("UNISERVER_MARGINS", "nominal extended"),
        ("UNISERVER_INJECTOR", "True"),
        ("UNISERVER_WEIBULL_SEED", "1+1"),
        ("NOVA_USE_SERVICE_TOKEN", "False"),
    ],
)
def test_a_bad_setting_is_refused_before_the_install(
    node: Node, setting: str, value: str
) -> None:
    node.env[setting] = value

    assert setting in node.refusal("stack")
    assert not node.calls("setup_develop")


def test_a_bad_distribution_stops_the_stack(node: Node) -> None:
    node.env |= {"UNISERVER_INJECTOR": "weibull", "UNISERVER_WEIBULL_SHAPE": "-1"}

    said = node.refusal("stack")
    assert "shape" in said
    assert "UNISERVER_WEIBULL_" in said
