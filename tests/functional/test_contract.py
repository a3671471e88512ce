"""The internals of Nova that we touch are listed, and this release has them."""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import nova_uniserver
from nova_uniserver.compat import abilities, contract
from nova_uniserver.compat.contract import Internal

PACKAGE = Path(nova_uniserver.__file__).parent
LISTED = {each.name for each in contract.internals()}
OURS = [
    "nova_uniserver.compute.manager:UniServerComputeManager",
    "nova_uniserver.compute.driver:UniServerDriver",
    "nova_uniserver.scheduler.manager:UniServerSchedulerManager",
    "nova_uniserver.scheduler.filter:UniServerFilter",
    "nova_uniserver.scheduler.weigher:UniServerWeigher",
]
# A launcher, in a Nova that has been changed.
START = """
import importlib.metadata, sys
from nova_uniserver.cmd import compute
from nova import service
from nova.compute.manager import ComputeManager
{change}
service.Service.create = lambda **_: sys.exit("The service is being made.")
sys.argv[1:] = ["--config-file", "nova.conf"]
compute.main()
"""


@pytest.mark.parametrize("service", ["compute", "scheduler"])
@pytest.mark.core
def test_this_release_keeps_the_contract(service):
    # In a new process, since other tests replace parts of Nova in this one.
    command = [sys.executable, "-m", contract.__name__, service]
    assert subprocess.check_output(command, text=True).strip() == ""


@pytest.mark.core
def test_each_method_that_we_override_is_listed():
    missing = set()
    for name in OURS:
        module, _, kind = name.partition(":")
        classes = getattr(importlib.import_module(module), kind).__mro__
        novas = next(each for each in classes if each.__module__.startswith("nova."))
        missing |= {
            f"{novas.__module__}:{novas.__name__}.{member}"
            for each in classes[: classes.index(novas)]
            for member, value in vars(each).items()
            if inspect.isfunction(value) and hasattr(novas, member)
            if not member.startswith("__")
        }
    # Some releases have these two, and Nova calls them only there.
    optional = ("graceful_shutdown", "set_shutdown_in_progress")
    assert {each for each in missing - LISTED if not each.endswith(optional)} == set()


def uses(path):
    """The names that a module reaches through its imports from Nova."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    modules = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "nova"
        for alias in node.names
    }
    chains = [node for node in nodes if isinstance(node, ast.Attribute)]
    for node in set(chains) - {each.value for each in chains}:
        first, _, rest = ast.unparse(node).partition(".")
        if first in modules and "(" not in rest:
            yield f"{modules[first]}:{rest}"


def test_each_name_that_a_service_takes_from_nova_is_listed():
    files = [
        path
        for folder in ("cloud", "compat", "compute", "scheduler")
        for path in (PACKAGE / folder).rglob("*.py")
        # The first runs in the demo, and the second in Nova's API.
        if not path.stem.endswith(("embedded", "validator"))
    ]
    used = {name for path in files for name in uses(path)}
    assert len(used) > 50
    assert used - LISTED == set()


@pytest.mark.parametrize(
    ("parameters", "kept"),
    [
        (["a", "b"], True),
        (["a", "b", "c"], True),
        (["a", "..."], True),
        (["a"], False),
        (["b", "a"], False),
    ],
)
def test_a_signature_is_kept_if_our_call_still_fits(monkeypatch, parameters, kept):
    monkeypatch.setattr(abilities, "hook", lambda a, b, c=0: None, raising=False)
    internal = Internal("both", "all", f"{abilities.__name__}:hook", parameters)
    assert (contract.breach(internal) is None) == kept


def start(tmp_path, change, driver="fake.FakeDriver"):
    options = f"[DEFAULT]\ntransport_url = fake:/\ncompute_driver = {driver}\n"
    (tmp_path / "nova.conf").write_text(options)
    program = [sys.executable, "-c", START.format(change=change)]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    return (done.stdout + done.stderr).splitlines()


def test_a_missing_hook_refuses_the_start_and_names_itself(tmp_path):
    assert start(tmp_path, "del ComputeManager._init_instance")[-1] == (
        "Cannot start: this Nova differs from those that we know: "
        "nova.compute.manager:ComputeManager._init_instance is missing"
    )


@pytest.mark.parametrize(
    ("driver", "ending"),
    [
        ("libvirt.LibvirtDriver", "LibvirtDriver._cleanup_rbd is missing"),
        ("fake.FakeDriver", "The service is being made."),
    ],
)
def test_the_libvirt_driver_is_checked_only_where_it_is_used(tmp_path, driver, ending):
    change = (
        "from nova.virt.libvirt import driver\ndel driver.LibvirtDriver._cleanup_rbd"
    )
    assert start(tmp_path, change, driver)[-1].endswith(ending)


def test_a_newer_release_starts_with_a_warning(tmp_path):
    newer = (
        "real = importlib.metadata.version\n"
        "importlib.metadata.version = lambda n: '99.0.0' if n == 'nova' else real(n)"
    )
    lines = start(tmp_path, newer)
    assert lines[-1] == "The service is being made."
    assert any("WARNING" in line and "Nova 99.0.0 is newer" in line for line in lines)
