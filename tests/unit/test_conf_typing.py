"""What people type into nova.conf has the effect that they meant, or is refused."""

import pytest

from nova_uniserver import conf
from nova_uniserver.exception import BadInput
from nova_uniserver.policy import priority

UUID = "0f3c9a1e-77b2-4c0d-9e5a-1b2c3d4e5f60"
HEX = UUID.replace("-", "")


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "nova.conf"
        path.write_text(text + "\n")
        return conf.load([str(path)])

    return load


@pytest.fixture
def rules(load):
    return lambda line: conf.priority.settings(load(f"[uniserver]\n{line}"))


@pytest.fixture
def refusal(load, tmp_path):
    def refusal(text):
        with pytest.raises(BadInput) as caught:
            load(text)
        (line,) = str(caught.value).splitlines()
        assert str(tmp_path / "nova.conf") in line
        return line

    return refusal


@pytest.mark.parametrize("option", ["exempt_projects", "exempt_flavors"])
@pytest.mark.parametrize(
    "typed",
    [
        "a,b",
        "a , b ,",
        "a,,b",
        "a, b  # load balancers, and Bob's",
        'a, b  # the "good" ones',
        "a, b #",
        '"a", "b"',
        "'a','b'",
        '"a" "b"',
        '"a", b',
        '"a,b"',
        '"a", "b"  # not "c"',
        "[a, b]",
        "['a', 'b']",
        '("a", "b")',
        "a\n  b",
        '"a"\n  "b"',
        "\n  a,  # first\n  #c,\n  ; d\n\tb",
        '[\n  "a",\n  "b",\n  ]',
    ],
)
def test_each_way_to_type_two_names_gives_both(rules, option, typed):
    assert getattr(rules(f"{option} = {typed}"), option) == {"a", "b"}


@pytest.mark.parametrize("option", ["exempt_projects", "exempt_flavors"])
@pytest.mark.parametrize(
    "typed",
    [
        "a;b",
        "a; b",
        "a ; load balancers",
        '"a, b',
        "[a, b",
        "[a], [b]",
        "[u'a', u'b']",
        "\u201ca\u201d, \u201cb\u201d",
        "a, \\\n  b",
        "a | b",
        "\n  - a\n  - b",
        "= a",
        "a\u200b",
    ],
)
def test_names_that_cannot_be_told_apart_are_refused(refusal, option, typed):
    assert f"[uniserver] {option}: " in refusal(f"[uniserver]\n{option} = {typed}")


@pytest.mark.parametrize(
    "typed", [HEX, HEX.upper(), UUID, f"other {UUID.upper()}", f"{HEX}#octavia"]
)
@pytest.mark.parametrize("project", [HEX, UUID])
def test_a_project_is_exempt_however_its_id_is_written(rules, typed, project):
    settings = rules(f"exempt_projects = {typed}")
    assert priority.rank("small", {}, project, settings).exempt
    assert not priority.rank("small", {}, "1" + project[1:], settings).exempt


@pytest.mark.parametrize(
    "name", ["big db", "m1 (ssd)", "db[2]", "bob's", "SCS-2V:4:10", "gr\u00f6\u00dfe"]
)
def test_a_flavor_may_have_an_unusual_name(rules, name):
    assert rules(f"exempt_flavors = {name},").exempt_flavors == {name}
    assert rules(f'exempt_flavors = "{name}"').exempt_flavors == {name}
    assert rules(f"exempt_flavors = a, {name}").exempt_flavors == {"a", name}
    assert rules(f"flavor_priorities = {name}:3").by_flavor == {name: 3}


@pytest.mark.parametrize("name", ["db # 2", "a, b", "a;b", "[x]"])
def test_a_quoted_flavor_may_have_any_name(rules, name):
    assert rules(f'exempt_flavors = "{name}",').exempt_flavors == {name}
    assert rules(f'flavor_priorities = "{name}":3').by_flavor == {name: 3}


@pytest.mark.parametrize("typed", ["amphora db", "amphora db  # x, y", "db #2,"])
def test_what_may_be_one_flavor_or_more_is_refused(refusal, typed):
    assert "exempt_flavors: " in refusal(f"[uniserver]\nexempt_flavors = {typed}")


@pytest.mark.parametrize(
    "typed",
    [
        "db:3,load:0",
        "db : 3 , load : 0,",
        '"db":3, "load":0',
        '"db":"3", "load":"0"',
        '"db:3,load:0"',
        "{'db': 3, 'load': 0}",
        "db:3 load:0",
        "db:3  # ledgers\n  load:0",
        "db:3,load:0,db:3",
    ],
)
def test_each_way_to_type_priorities_gives_the_same(rules, typed):
    assert rules(f"flavor_priorities = {typed}").by_flavor == {"db": 3, "load": 0}


@pytest.mark.parametrize(
    "typed",
    [
        *("db", "db=3", "db:high", "db:4", "db:-1", "db:", ":3", "db:3,db:0"),
        *("db:3;batch:0", "db:3; batch:0", "db,batch:0", '"db:3", "batch:0"'),
        *("db:3.batch:0 x", "db:high batch:0", "db:3/batch:0"),
    ],
)
def test_a_priority_that_cannot_be_meant_is_refused(refusal, typed):
    line = refusal(f"[uniserver]\nflavor_priorities = {typed}")
    assert "[uniserver] flavor_priorities: " in line


def test_a_list_that_is_set_twice_in_one_file_is_refused(refusal):
    text = "[uniserver]\nexempt_projects = a\n[UniServer]\nexempt_projects = b"
    assert "exempt_projects: " in refusal(text)


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        ("uniserver_fencing", "rack_key", "rack  # as in the CMDB"),
        ("uniserver_fencing", "rack_key", "rack ; as in the CMDB"),
        ("uniserver_fencing", "rack_key", "rack\n  row"),
        ("uniserver_fencing", "devices_file", "# none yet"),
        ("uniserver_fencing", "probe_command", "probe {host}  # ours"),
        ("uniserver_fencing", "heartbeat_database", "mysql://u:hidden@db/a # cell1"),
        ("uniserver_recovery", "coordination_url", "redis://:hidden@db\n  # old"),
        ("uniserver_auth", "username", "uniserver # ours"),
    ],
)
def test_a_comment_never_becomes_part_of_a_value(refusal, group, name, value):
    line = refusal(f"[{group}]\n{name} = {value}")
    assert f"[{group}] {name}: " in line
    assert "hidden" not in line


def test_a_password_or_a_quoted_argument_may_look_like_a_comment(load):
    command = "sh -c 'ping {host} ; true # x'\n  --quiet"
    options = load(
        f"[uniserver_auth]\npassword = #a #b\n"
        f"[uniserver_fencing]\nprobe_command = {command}"
    )
    assert conf.fencing.settings(options).probe_command[-1] == "--quiet"


@pytest.mark.parametrize(
    "group",
    [
        *("DEFAULT", "default", "libvirt", "oslo_messaging_rabbit", "acme"),
        *("uniserver_recovery", "uniserver_auth", "nova_uniserver", "nova-uniserver"),
        *("univserver", "uni-server", "unisever", " uniserver ", "unisrv"),
    ],
)
@pytest.mark.parametrize("name", ["dry_run", "Dry-Run", "dryrun", "uniserver.dry_run"])
def test_dry_run_in_another_group_is_refused(refusal, group, name):
    assert f"[{group}]" in refusal(f"[{group}]\n{name} = true")


@pytest.mark.parametrize(
    "text",
    [
        "[uniserver]\n  dry_run = true",
        "[uniserver]\npredictor = trend\n  dry_run = true",
        "[uniserver]\nexempt_flavors = a,\n\tdry_run: true",
        "[uniserver]\nflavor_priorities = a:1\n  dry_run = 1",
        "[uniserver_auth]\npassword = hidden\n dry_run = true",
        "[libvirt]\nvirt_type = kvm\n  dry_run = true",
        "[libvirt]\nvirt_type = kvm\n  [uniserver]\n  predictor = trend",
    ],
)
def test_an_indented_option_is_refused(refusal, text):
    line = refusal(text)
    assert "dry_run" in line or "[uniserver]" in line
    assert "hidden" not in line


def test_every_option_is_refused_outside_its_group(refusal):
    groups = dict(conf.list_opts() + conf.list_simulation_opts())
    del groups["uniserver_auth"]
    for opt in (opt for opts in groups.values() for opt in opts):
        novas = opt.dest in ("enabled", "driver", "timeout")
        for group in ["DEFAULT"] if novas else ["DEFAULT", "libvirt"]:
            assert f"[{group}] {opt.dest}: " in refusal(f"[{group}]\n{opt.dest} = 1")


def test_a_group_may_be_written_in_capitals(load):
    assert load("[UniServer]\ndry_run = true").uniserver.dry_run


def test_the_groups_of_plug_ins_and_logins_are_left_alone(load):
    text = (
        "[my_predictor]\nwindow = 5\nenabled = true\nretry_interval = 1\n"
        "poll_interval = 3\nsysfs_root = /sys\n"
        "[keystone_uniserver]\ntimeout = 5\n"
        "[uniserver_auth]\nauth_section = keystone_uniserver"
    )
    assert load(text).uniserver_auth.auth_section == "keystone_uniserver"


def test_a_huge_file_is_refused_in_a_short_line(refusal):
    assert len(refusal("x" * 5_000_000)) < 1000
    assert len(refusal("x" * 1_000_000)) < 1000
