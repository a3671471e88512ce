import pytest

from nova_uniserver import conf
from nova_uniserver.compute.margins.controller import MarginController
from nova_uniserver.exception import BadInput
from nova_uniserver.policy.lifecycle import State
from nova_uniserver.reporting import events
from nova_uniserver.reporting.events import Kind


@pytest.fixture
def told():
    with events.listening((found := []).append):
        yield found


@pytest.fixture
def knob(tmp_path):
    (path := tmp_path / "knob").write_text("Extended\n")
    return path


def margin_controller(knob, dry_run=False, **options):
    values = {
        "driver": "command",
        "mode": "extended",
        "read_command": f"cat {knob}",
        **{
            f"{m}_command": f"sh -c 'echo {m} >{knob}'" for m in ("nominal", "extended")
        },
        **options,
    }
    path = knob.with_name("nova.conf")
    path.write_text(
        "[uniserver_margins]\n" + "".join(f"{k} = {v}\n" for k, v in values.items())
    )
    loaded = conf.load([str(path)])
    return MarginController(
        "a", conf.margins.settings(loaded), conf.margins.commands(loaded), dry_run
    )


def modes(host, knob, *states):
    found = []
    for state in states:
        host.run(state)
        assert host.mode == knob.read_text().strip().lower()
        found.append(host.mode)
    return found


@pytest.mark.parametrize(("returns", "last"), [(False, "nominal"), (True, "extended")])
def test_it_retreats_at_once_and_returns_only_by_the_setting(knob, returns, last):
    knob.write_text("nominal")
    host = margin_controller(knob, return_to_extended=returns)
    states = (State.RELIABLE, State.UNRELIABLE, State.UNAVAILABLE, State.RELIABLE)
    assert modes(host, knob, *states) == ["extended", "nominal", "nominal", last]


def test_an_operators_own_switch_stands_only_while_the_host_is_reliable(knob):
    host = margin_controller(knob)
    for state, mode in ((State.UNRELIABLE, "nominal"), (State.RELIABLE, "extended")):
        knob.write_text("extended")
        assert modes(host, knob, state) == [mode]
    assert not host.retreated


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("true", "read_command shows no change"),
        ("sh -c 'echo no MSR >&2; exit 3'", "nominal_command exits with 3: no MSR"),
        ("/nonexistent", "nominal_command cannot be run"),
        ("sleep 600", "nominal_command gave no answer"),
    ],
)
def test_a_failed_switch_alerts_once_and_the_mode_stays_true(
    knob, told, command, cause
):
    host = margin_controller(
        knob, nominal_command=command, timeout=2 if "sleep" in command else 60
    )
    rounds = [State.UNRELIABLE] * (1 if "sleep" in command else 2)
    assert set(modes(host, knob, *rounds)) == {"extended"}
    (alert,) = told
    assert (alert.kind, alert.alert) == (Kind.MARGINS_FAILED, True)
    assert cause in alert.sentence


def test_margins_that_cannot_be_read_are_published_as_extended_and_left(knob, told):
    host = margin_controller(knob, read_command="echo 0x1f")
    host.run(State.RELIABLE)
    assert (host.mode, knob.read_text()) == ("extended", "nominal\n")
    assert "read_command prints '0x1f'" in told[0].sentence


def test_a_dry_run_switches_nothing(knob, told):
    assert modes(margin_controller(knob, dry_run=True), knob, State.UNRELIABLE) == [
        "extended"
    ]
    assert "would switch to nominal" in told[0].sentence


def test_a_missing_command_refuses_the_start(knob):
    with pytest.raises(BadInput, match="read_command: the command driver needs it"):
        margin_controller(knob, read_command="")


def test_governed_margins_need_the_command_driver(knob):
    with pytest.raises(BadInput, match="needs driver = command"):
        margin_controller(knob, mode="governed", driver="static")


def test_a_governed_host_stores_its_exposure_before_it_extends(knob):
    knob.write_text("nominal")
    host, saved = margin_controller(knob, mode="governed"), []
    host.lease(600)
    host.run(State.RELIABLE, lambda: saved.append((host.history, knob.read_text())))
    assert [(past.exposed, then) for past, then in saved] == [(True, "nominal")]
    assert host.mode == "extended"


def test_a_governed_host_that_cannot_store_a_setback_stays_nominal(knob):
    def save():
        raise OSError("read-only")

    knob.write_text("nominal")
    host = margin_controller(knob, mode="governed")
    host.lease(600)
    for _ in range(2):
        with pytest.raises(OSError, match="read-only"):
            host.run(State.RELIABLE, save)
    assert knob.read_text() == "nominal"


def test_a_governed_hosts_retreat_ends_its_lease(knob):
    knob.write_text("nominal")
    host = margin_controller(knob, mode="governed", return_to_extended=True)
    host.lease(600)
    states = (State.RELIABLE, State.UNRELIABLE, State.RELIABLE)
    assert modes(host, knob, *states) == ["extended", "nominal", "nominal"]
    with pytest.raises(BadInput, match="stays at nominal"):
        host.lease(600)
    host.forget_setbacks()
    assert modes(host, knob, State.RELIABLE) == ["nominal"]
    host.lease(600)
    assert modes(host, knob, State.RELIABLE) == ["extended"]
