import pytest

from nova_uniserver import conf
from nova_uniserver.cli import simulate
from nova_uniserver.simulation.experiment import results, scenarios, sweeps
from tests import command

SMALL = ("--scenario", "fleet", "--hosts", "6", "--seeds", "2")


def run(*words, **more):
    return command.run("simulate", *words, **more)


def config(tmp_path, text):
    (tmp_path / "nova.conf").write_text(text)
    return "--config-file", tmp_path / "nova.conf"


def by_policy(done, figure):
    assert done.status == 0, done.messages
    return {row["policy"]: row[figure] for row in done.result}


def test_the_reports_policies_lose_high_priority_in_the_published_order(tmp_path):
    killed = by_policy(run("--scenario", "report", "--plot", tmp_path), "high_killed")
    assert killed["nosm+nomig"] <= killed["sm+r"] < killed["sm+nomig"]
    drawn = {each.name: each.read_bytes()[:4] for each in tmp_path.iterdir()}
    names = ("report-active.png", "report-lost.png", "report-nominal.png")
    assert drawn == dict.fromkeys(names, b"\x89PNG")


def test_the_same_seeds_give_the_same_result_and_they_differ_from_each_other():
    first = run(*SMALL)
    assert len(first.result) == 6
    assert first.stdout == run(*SMALL).stdout
    assert by_policy(first, "migrations_ci")["full"] > 0
    assert run(*SMALL, "--policy", "Full").result == [first.result[4]]


@pytest.mark.parametrize("name", scenarios.BY_NAME)
def test_a_seed_whose_hosts_are_shared_out_gives_the_same_result(name):
    scenario = scenarios.BY_NAME[name]
    policies, settings = scenario.policies, scenario.settings(conf.load())
    found = results.gather(scenario, policies, 6, 1, settings, lambda done: None)
    expected = scenario.play(policies, 6, settings, 1)
    assert [each.outcomes for each in found] == [[each] for each in expected]


def test_without_errors_prediction_and_the_oracle_add_nothing(tmp_path):
    rows = run(*SMALL, *config(tmp_path, "[uniserver_simulation]\nannounced_share=0"))
    reactive, full, oracle = (row | {"policy": ""} for row in rows.result[3:])
    assert reactive == full == oracle
    assert full["killed_0"] > 0


def test_an_operators_settings_reach_the_policies_and_beat_the_reports(tmp_path):
    never = "[uniserver]\nunreliable_threshold = 1\nunavailable_threshold = 1\n"
    done = run("--scenario", "report", "--seeds", "1", *config(tmp_path, never))
    assert by_policy(done, "migrations")["sm+r"] == 0
    assert by_policy(done, "migrations_ci")["sm+r"] is None


@pytest.mark.parametrize("name", simulate.SWEEPS)
def test_each_sweep_changes_the_result_and_is_drawn(name, tmp_path):
    scenario = "report" if name == "unstated" else "fleet"
    short = "[uniserver_simulation]\nduration = 400000\nrack_size = 4\n"
    if name == "announced":
        # Or high priority would never run on a host that fails.
        short += "extended_share = 0.75\n"
    size = ("--hosts", "4" if name == "unstated" else "16", "--seeds", "1")
    plot = ("--plot", tmp_path / "new")
    rows = run(
        "--scenario", scenario, "--sweep", name, *size, *plot, *config(tmp_path, short)
    ).result
    own = [row for row in rows if row["policy"] == rows[1]["policy"]]
    assert len({(row["setting"], row["value"]) for row in own}) == len(own) > 1
    assert len({str(list(row.values())[2:]) for row in own}) > 1
    assert (tmp_path / f"new/sweep-{name}.png").stat().st_size


def test_a_table_shows_each_interval_beside_its_mean():
    lines = run(*SMALL, "--policy", "reactive", form="table").stdout.splitlines()
    assert "| 50.0% +-0.0% " in lines[3]
    assert [line.count(f" {n}: ") for n, line in enumerate(lines[3:7])] == [3] * 4


def test_the_parser_offers_what_exists():
    assert (*scenarios.BY_NAME, "power") == simulate.SCENARIOS
    assert tuple(sweeps.BY_NAME) == simulate.SWEEPS


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--hosts", "0"), "--hosts: 0 is not between 1 and 20000"),
        (("--seeds", "1001"), "--seeds: 1001 is not between 1 and 1000"),
        (("--policy", "ful"), "--policy: fleet has no 'ful'; did you mean 'full'?"),
        (("--sweep", "unstated"), "--sweep: unstated is not for fleet"),
        (("--plot", __file__), f"--plot: {__file__}: File exists"),
    ],
)
def test_a_bad_argument_is_refused_before_the_run(words, message):
    done = run("--scenario", "fleet", *words)
    assert (done.status, done.messages) == (1, [message])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("anounced_share = 1", "did you mean announced_share?"),
        ("announced_share = 50%", "announced_share: "),
        ("min_warning = 90000", "max_warning: is below min_warning"),
        ("first_error_rate = 600", "last_error_rate: must be above"),
    ],
)
def test_a_bad_assumption_is_named(tmp_path, line, cause):
    done = run(*SMALL, *config(tmp_path, f"[uniserver_simulation]\n{line}\n"))
    assert done.status == 1
    assert cause in done.messages[0]
