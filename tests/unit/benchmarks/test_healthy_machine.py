from importlib import metadata

from nova_uniserver import conf
from nova_uniserver.conf.sources import SOURCES
from nova_uniserver.sources import reader
from tools.benchmarks import healthy_machine


def test_each_of_our_sources_works_on_the_benchmarks_machine(tmp_path):
    healthy_machine.write(tmp_path)
    (path := tmp_path / "nova.conf").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{key} = {value}\n" for key, value in own.items())
            for group, own in healthy_machine.options(tmp_path).items()
        )
    )
    sources = reader.linux_sources(conf.sources.settings(conf.load([str(path)])))
    polls = reader.Reader(sources, {}, rebooted=False, timeout=60)
    first, second, third = (polls.read(1.8e9 + n, wait_for_all=True) for n in range(3))
    ours = {
        each.name
        for each in metadata.entry_points(group=SOURCES)
        if each.module.startswith("nova_uniserver.")
    }
    assert ours <= first.cursors.keys()
    assert (third.faults, third.errors, third.conditions) == ((), (), ())
    assert third.cursors == second.cursors
