"""The scenario power, on a small fleet."""

import pytest

from nova_uniserver import conf
from nova_uniserver.simulation.experiment.draws import CORES, SIZES, BootRequest
from nova_uniserver.simulation.power import trial
from nova_uniserver.simulation.power.scenario import POWER
from nova_uniserver.simulation.power.week import Week
from tests import command

DAY = 86400


def settings(**assumed):
    options = conf.load()
    for name, value in assumed.items():
        options.set_override(name, value, "uniserver_simulation")
    return POWER.settings(options)


def run(name, week, rules):
    (policy,) = (each for each in POWER.policies if each.name == name)
    return trial.PowerTrial(week, policy, rules).run([()] * len(week.margins)).figures


def test_the_command_orders_the_policies_by_energy(tmp_path):
    file = tmp_path / "day.conf"
    file.write_text(f"[uniserver_simulation]\nduration = {DAY}\n")
    words = "simulate", "--scenario", "power", "--hosts", "30", "--config-file", file
    assert command.run(*words, "--plot", tmp_path).status != 0
    rows = {each["policy"]: each for each in command.run(*words).result}
    assert list(rows) == ["always-on", "margins", "parking", "both", "ideal"]
    kwh = {name: each["energy_kwh"] for name, each in rows.items()}
    assert kwh["ideal"] < kwh["both"] < kwh["margins"] < kwh["always-on"]
    assert kwh["ideal"] < kwh["parking"] < kwh["margins"]
    assert len({each["high_requests"] for each in rows.values()}) == 1
    assert rows["both"]["high_refused"] <= rows["always-on"]["high_refused"]


def test_the_load_swings_between_its_night_and_its_peak():
    requests = Week(200, 1, settings()).requests

    def load(hour):
        times = [day * DAY + hour * 3600 for day in range(1, 7)]
        cores = sum(
            SIZES[each.priority]
            for time in times
            for each in requests
            if each.time <= time < each.time + each.lifetime
        )
        return cores / len(times) / 200 / CORES

    assert load(0) == pytest.approx(0.7, rel=0.05)
    assert load(12) == pytest.approx(0.7 * 0.33, rel=0.1)


def test_the_meters_agree_with_a_sum_by_hand():
    rules = settings(duration=36000)
    week = Week(3, 1, rules)
    week.requests, week.faults = [BootRequest(0, 2, DAY)], []
    busy = 120 * 4 / 12
    assert run("always-on", week, rules)["energy_kwh"] == pytest.approx(
        (3 * 180 + busy) / 100
    )
    least = 180 + busy * 0.81**2 + 2 * 10
    assert trial.ideal(week, rules).figures["energy_kwh"] == pytest.approx(least / 100)


def test_hosts_that_never_wake_cost_requests():
    def refused(share):
        rules = settings(duration=DAY, failed_wake_share=share)
        return run("parking", Week(20, 1, rules), rules)["high_refused"]

    assert refused(1) > refused(0)


def test_only_extended_margins_bring_their_failures():
    rules = settings(duration=DAY, extended_mttf=3600, nominal_mttf=1e15)
    week = Week(20, 1, rules)
    assert run("always-on", week, rules)["low_killed"] == 0
    assert run("margins", week, rules)["low_killed"] > 0
