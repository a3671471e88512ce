"""Our options are documented and bounded, and a mistake gets one clear line."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
from oslo_config import cfg, types

from nova_uniserver import conf
from nova_uniserver.exception import BadInput

ETC = Path(__file__).resolve().parents[2] / "etc" / "nova"
# These options are keystoneauth's, so their help and bounds are not ours to set.
FOREIGN_GROUP = "uniserver_auth"


def value_type(opt):
    """The type of an option's value, or of each item in a list."""
    return getattr(opt.type, "item_type", opt.type)


def each_option(kind=object):
    cases = [
        pytest.param(group, opt, id=f"{group}.{opt.dest}")
        for group, opts in conf.list_opts() + conf.list_simulation_opts()
        for opt in opts
        if group != FOREIGN_GROUP and isinstance(value_type(opt), kind)
    ]
    assert cases
    return pytest.mark.parametrize(("group", "opt"), cases)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "nova.conf"


def load(path, text):
    path.write_text(text)
    return conf.load([str(path)])


def refusal(*paths):
    with pytest.raises(BadInput) as caught:
        conf.load([str(path) for path in paths])
    (line,) = str(caught.value).splitlines()
    return line


def cause_of_refusing(path, group, name, value):
    path.write_text(f"[{group}]\n{name} = {value}\n")
    line, place = refusal(path), f"{path}: [{group}] {name}: "
    assert line.startswith(place)
    return line.removeprefix(place)


def test_the_sample_is_current(tmp_path):
    fresh = tmp_path / "sample"
    settings = ETC / "nova-uniserver-config-generator.conf"
    command = [sys.executable, "-m", "oslo_config.generator"]
    command += [f"--config-file={settings}", f"--output-file={fresh}"]
    subprocess.run(command, cwd=tmp_path, check=True)

    sample = (ETC / "nova-uniserver.conf.sample").read_text()
    assert sample == fresh.read_text(), "regenerate it: tox -e genconfig"
    assert all(f"\n[{group}]\n" in sample for group, _ in conf.list_opts())
    assert "uniserver_simulation" not in sample


@each_option()
def test_an_option_has_help(group, opt):
    assert opt.help
    assert opt.help.strip()


@each_option(types.Number)
def test_a_number_has_bounds(group, opt):
    number = value_type(opt)
    assert None not in (number.min, number.max)
    assert -math.inf < number.min < number.max < math.inf


@each_option(types.Number)
def test_a_number_may_equal_either_bound(path, group, opt):
    for bound in (value_type(opt).min, value_type(opt).max):
        loaded = load(path, f"[{group}]\n{opt.dest} = {bound}\n")
        assert loaded[group][opt.dest] in (bound, [bound])


@each_option(types.Number)
def test_a_number_beyond_a_bound_is_refused(path, group, opt):
    low, high = value_type(opt).min, value_type(opt).max
    assert "greater than" in cause_of_refusing(path, group, opt.dest, low - 1)
    assert "less than" in cause_of_refusing(path, group, opt.dest, 2 * abs(high) + 1)


@each_option(types.Number)
def test_what_is_no_number_is_refused(path, group, opt):
    assert "'ten'" in cause_of_refusing(path, group, opt.dest, "ten")
    for value in ("nan", "inf", "-inf"):
        assert cause_of_refusing(path, group, opt.dest, value)


@each_option((types.Number, types.Boolean))
def test_an_empty_number_or_switch_is_refused(path, group, opt):
    # An empty list is a list, but an empty item in one is not a value.
    empty = ",1" if isinstance(opt.type, types.List) else ""
    assert cause_of_refusing(path, group, opt.dest, empty)


@pytest.mark.parametrize(
    ("group", "name", "value", "cause"),
    [
        ("uniserver", "poll_interval", "nan", "finite number"),
        ("uniserver", "poll_interval", "", "finite number"),
        ("uniserver", "poll_interval", "10 # seconds", "'10 # seconds'"),
        ("uniserver", "poll_interval", "10\n  20", "'10\\n20'"),
        ("uniserver", "poll_interval", "$interval", "interval"),
        ("uniserver_trend", "bins", "", "whole number"),
        ("uniserver_trend", "bins", "2.5", "'2.5'"),
        ("uniserver_injector", "enabled", "maybe", "'maybe'"),
        ("uniserver_margins", "mode", "low", "nominal, extended"),
        ("uniserver_margins", "mode", "", "nominal, extended"),
    ],
)
def test_a_bad_value_is_explained(path, group, name, value, cause):
    assert cause in cause_of_refusing(path, group, name, value)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("pol_interval", "no such option; did you mean poll_interval?"),
        ("poll-interval", "no such option; did you mean poll_interval?"),
        ("Poll_Interval", "no such option; did you mean poll_interval?"),
        ("xyzzy", "no such option"),
    ],
)
def test_a_misspelt_option_is_refused(path, name, cause):
    assert cause_of_refusing(path, "uniserver", name, 5) == cause


def test_a_misspelt_group_is_refused(path):
    path.write_text("[uniserver_trends]\nbins = 12\n")
    assert refusal(path) == (
        f"{path}: [uniserver_trends]: no such group; did you mean uniserver_trend?"
    )


def test_the_rest_of_nova_conf_is_left_alone(path):
    text = "[DEFAULT]\nhost = a\n[libvirt]\nvirt_type = qemu\n"
    loaded = load(path, text + "[uniserver]\npoll_interval = 3\n")
    assert loaded.uniserver.poll_interval == 3


def test_a_mistake_is_traced_to_the_file_that_holds_it(tmp_path):
    first, second, third = (tmp_path / name for name in ("a.conf", "b.conf", "c.conf"))
    first.write_text("[uniserver]\npoll_interval = 3\n")
    second.write_text("[uniserver]\npoll_interval = soon\n")
    third.write_text("[uniserver]\nbin_width = 60\n")
    assert refusal(first, second, third).startswith(
        f"{second}: [uniserver] poll_interval: "
    )


def test_a_mistake_in_a_config_directory_is_found(path):
    path.write_text("[uniserver]\nxyzzy = 3\n")
    options = cfg.ConfigOpts()
    conf.register(options)
    options([f"--config-dir={path.parent}"], default_config_files=[])
    with pytest.raises(BadInput) as caught:
        conf.check(options)
    assert str(caught.value) == f"{path}: [uniserver] xyzzy: no such option"


def test_a_missing_file_is_named(path):
    assert refusal(path).startswith(f"{path}: cannot be read: ")
    assert "No such file" in refusal(path)


def test_a_directory_in_place_of_a_file_is_named(tmp_path):
    assert refusal(tmp_path).startswith(f"{tmp_path}: cannot be read: ")
    assert "Is a directory" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"[uniserver]\npoll_interval\n", ":2, No ':' or '='"),
        (b"[uniserver\npoll_interval = 3\n", ":1, Invalid section"),
        (b"poll_interval = 3\n", ":1, Section must be started"),
        (b"[uniserver]\n  poll_interval = 3\n", ":2, Unexpected continuation"),
        ("[uniserver]\n".encode("utf-16"), "utf-8"),
    ],
)
def test_an_unparsable_file_is_named_with_the_cause(path, content, cause):
    path.write_bytes(content)
    line = refusal(path)
    assert str(path) in line
    assert cause in line


def test_the_minimal_example_is_all_that_a_service_needs():
    example = Path(__file__).parents[2] / "etc/nova/nova-uniserver-minimal.conf"
    options = conf.load([str(example)])
    assert options.uniserver.dry_run
    assert conf.auth.access(options).session.auth.auth_url.endswith("/v3")


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("", "auth_type: not set"),
        ("auth_type = pasword", "pasword"),
        ("auth_type = password", "auth_url"),
    ],
)
def test_incomplete_credentials_are_refused(tmp_path, lines, cause):
    path = tmp_path / "nova.conf"
    path.write_text(f"[uniserver_auth]\n{lines}\n")
    with pytest.raises(BadInput, match=rf"^\[uniserver_auth\].*{cause}"):
        conf.auth.access(conf.load([str(path)]))
