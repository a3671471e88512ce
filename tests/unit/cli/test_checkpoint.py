"""`checkpoint advise` gives Shiraz's figures, and agrees with a simulation."""

import itertools
import math
import random
import subprocess
import sys

import pytest

from nova_uniserver.policy.checkpoints import interval, shiraz
from tests import command

HOUR = 3600
PAIR = "--cost 30m --mtbf 5h --light-cost 1m"


def run(words):
    return command.run("checkpoint", "advise", *words.split())


def advise(words):
    done = run(words)
    assert done.status == 0, done.messages
    return done.result


def gaps(mean, shape, count=40_000):
    """Draw one gap from each of `count` equally likely ranges, to cut the noise."""
    draw, scale = random.Random(1).random, mean / math.gamma(1 + 1 / shape)
    chances = ((n + draw()) / count for n in range(count))
    return [scale * (-math.log(1 - each)) ** (1 / shape) for each in chances]


def finished(time, length):
    return max(time, 0) // length


@pytest.mark.parametrize(
    ("mtbf", "points"), [("5h", (6, 13, 26, 81)), ("20h", (12, 26, 51, 161))]
)
def test_the_published_switching_points(mtbf, points):
    for ratio, point in zip((5, 25, 100, 1000), points, strict=True):
        words = f"--cost 30m --mtbf {mtbf} --light-cost {1800 / ratio}s --shape 0.6"
        assert abs(advise(words)["switch_after"] - point) <= 1


@pytest.mark.parametrize(
    ("cost", "restart"), [(1800, 0), (1800, 900), (5, 60), (9000, 0), (36000, 600)]
)
def test_a_simulated_job_has_the_efficiency(cost, restart):
    advice = advise(f"--cost {cost}s --mtbf 5h --restart {restart}s")
    length, drawn = advice["interval_s"], gaps(5 * HOUR, 1)
    work = sum(finished(gap - restart, length) * (length - cost) for gap in drawn)
    assert advice["efficiency"] == pytest.approx(work / sum(drawn), rel=0.005)


@pytest.mark.parametrize(
    ("light", "shape", "stretch", "restart"),
    [(360, 0.6, 4, 0), (18, 0.6, 2, 0), (0.05, 0.4, 3, 300), (72, 1, 2, 600)],
)
def test_simulated_jobs_have_the_gain_the_saving_and_the_cost(
    light, shape, stretch, restart
):
    advice = advise(
        f"--cost 30m --mtbf 5h --light-cost {light}s --shape {shape} "
        f"--stretch {stretch} --restart {restart}s"
    )
    short, after = advice["light_interval_s"], advice["switch_after"]
    times = [gap - restart for gap in gaps(5 * HOUR, shape)]

    def totals(lights, heavies, long):
        work = lights * (short - light) + heavies * (long - 1800)
        return work, lights * light + heavies * 1800

    def switching(long):
        lights = sum(min(finished(each, short), after) for each in times)
        heavies = sum(finished(each - after * short - restart, long) for each in times)
        return totals(lights, heavies, long)

    usual = advice["interval_s"]
    turns = (sum(finished(each, n) for each in times) / 2 for n in (short, usual))
    base_work, base_writing = totals(*turns, usual)
    work, writing = switching(advice["stretch_interval_s"])
    simulated = {
        "switch_gain": switching(usual)[0] / base_work - 1,
        "stretch_saving": 1 - writing / base_writing,
        "stretch_cost": 1 - work / base_work,
    }
    assert {k: advice[k] for k in simulated} == pytest.approx(simulated, abs=0.002)


@pytest.mark.parametrize("cost", [0.001, 0.1, 0.499, 0.5, 2, 10])
def test_no_other_interval_is_much_better(cost):
    others = (interval.efficiency(cost + n / 500, cost, 1) for n in range(1, 1000))
    found = interval.efficiency(interval.best(cost, 1), cost, 1)
    assert max(others) - found < (0.011 if cost < 0.5 else 1e-12)


@pytest.mark.parametrize("cost", ["30m", "0.5h", ".5h", "1800.0s", "30M", "0,5h"])
def test_spellings_of_a_duration(cost):
    expected = {"interval_s": 8049.8, "efficiency": 0.6157}
    assert advise(f"--cost {cost} --mtbf 5h") == expected


def test_the_extremes_have_an_answer():
    for mtbf, shape, restart in itertools.product((0.01, 3e10), (0.1, 1), (0, 3)):
        for light, heavy in ((0.001, 0.002), (0.001, 9 * mtbf), (8 * mtbf, 9 * mtbf)):
            pair = shiraz.JobPair(
                light, heavy, shiraz.Gaps(mtbf, shape), restart * mtbf
            )
            assert 0 < pair.switching(pair.switch_after(), 100).work < mtbf


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--cost 30 --mtbf 5h", "--cost: '30'"),
        ("--cost 0s --mtbf 5h", "--cost: '0s'"),
        ("--cost 1s --mtbf 999999999h", "--mtbf"),
        ("--cost 1s --mtbf 5h --restart=-1s", "--restart"),
        ("--cost 9000h --mtbf 1s", "no progress"),
        ("--cost 1s --mtbf 1h --restart 900h", "no progress"),
        (PAIR, "--shape"),
        ("--cost 30m --mtbf 5h --stretch 2", "--light-cost"),
        ("--cost 1m --mtbf 5h --light-cost 1m --shape 0.6", "less than --cost"),
        *((f"{PAIR} --shape {each}", "--shape") for each in (0, 1.5, "nan")),
        *((f"{PAIR} --shape 1 --stretch {each}", "--stretch") for each in (0, "inf")),
    ],
)
def test_bad_input_is_named(words, cause):
    done = run(words)
    assert (done.status, done.stdout) == (1, "")
    assert cause in done.messages[0]


def test_it_needs_no_login_and_no_numpy():
    script = (
        "import sys; sys.modules.update(numpy=None, scipy=None, keystoneauth1=None);"
        "from nova_uniserver.cmd.cli import main; sys.exit(main())"
    )
    words = f"checkpoint advise {PAIR} --shape 0.6 --stretch 2".split()
    shown = subprocess.check_output([sys.executable, "-c", script, *words], text=True)
    assert "stretch_saving" in shown
