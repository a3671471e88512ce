import math
import subprocess
import sys
from pathlib import Path

import pytest
from scipy import stats

from nova_uniserver.exception import BadInput
from nova_uniserver.sources.values import ValuesFile
from nova_uniserver.sources.weibull import draw

TOOL = Path(__file__).parents[3] / "tools/weibull_gen.py"


def fit(values: list[float], shape: float, scale: float) -> float:
    """The Kolmogorov-Smirnov p-value against scipy's Weibull, cut off at 1."""
    truncated = stats.truncweibull_min(shape, 0, 1 / scale, scale=scale)
    return float(stats.kstest(values, truncated.cdf).pvalue)


def generate(*args: object) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, str(TOOL), *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(("shape", "scale"), [(0.5, 0.2), (1, 1), (1.5, 0.4), (5, 3)])
def test_values_fit_the_truncated_distribution(shape: float, scale: float) -> None:
    assert fit(draw(shape, scale, 20_000, seed=1), shape, scale) > 0.01


def test_fit_fails_for_near_misses() -> None:
    whole = stats.weibull_min(1.5, scale=0.7).rvs(20_000, random_state=1)
    for wrong in (
        draw(1.6, 0.7, 20_000, seed=1),
        draw(1.5, 0.77, 20_000, seed=1),
        list(whole.clip(0, 1)),
        list(whole / whole.max()),
    ):
        assert fit(wrong, 1.5, 0.7) < 1e-4


@pytest.mark.parametrize("shape", [0.01, 100])
@pytest.mark.parametrize("scale", [0.001, 1000])
def test_extreme_parameters_stay_in_range(shape: float, scale: float) -> None:
    values = draw(shape, scale, 1000, seed=1)
    assert all(0 <= value <= 1 for value in values)
    assert len(set(values)) > 900


@pytest.mark.parametrize(
    ("args", "name"),
    [
        ((math.nan, 1, 1, 0), "shape"),
        ((1, 0, 1, 0), "scale"),
        ((1, 1, 10**9, 0), "count"),
        ((1, 1, 1, -1), "seed"),
    ],
)
def test_bad_parameter_is_named(args: tuple[float, float, int, int], name: str) -> None:
    with pytest.raises(BadInput, match=f"^{name}: "):
        draw(*args)


def test_injector_reads_back_exactly_what_the_tool_drew(tmp_path: Path) -> None:
    path = tmp_path / "values"
    args = ("--shape", 0.3, "--scale", 0.5, "--count", 500, "--seed", 7)
    generate(*args, "-o", path).check_returncode()
    values = list(ValuesFile(path).values)
    assert values == draw(0.3, 0.5, 500, 7) != draw(0.3, 0.5, 500, 8)
    assert generate(*args).stdout == path.read_text()


def test_tool_refuses_a_bad_argument_in_one_line() -> None:
    result = generate("--shape", 0)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "--shape: 0.0 is not between 0.01 and 100\n"


def test_sources_load_without_scipy() -> None:
    script = (
        "import sys; from nova_uniserver.sources import edac, hypervisor, injector, "
        "reader, weibull; sys.exit('scipy' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
