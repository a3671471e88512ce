from pathlib import Path

import pytest
from oslo_config import cfg

from nova_uniserver import conf
from nova_uniserver.conf import injector, sources
from nova_uniserver.exception import BadInput
from nova_uniserver.sources import reader

ON = "[uniserver_injector]\nenabled = true\nvalues_file = /v\n"


def load(folder: Path, text: str) -> cfg.ConfigOpts:
    (folder / "nova.conf").write_text(text)
    return conf.load([str(folder / "nova.conf")])


def test_defaults_try_every_source_and_inject_nothing() -> None:
    options = conf.load()
    assert injector.settings(options) is None
    enabled = reader.linux_sources(sources.settings(options))
    # Only a machine that has a BMC tries that source.
    names = {source.name for source in enabled} - {"bmc"}
    assert names == {"edac", "rasdaemon", "aer", "smart", "dimms", "pstore"}


def test_injector_options_reach_the_settings(tmp_path: Path) -> None:
    text = (
        "interval = 2\nprobabilities = 0.6, 0.3, 0.1\nseed = 9\n"
        "nominal_threshold = 0.8\nextended_threshold = 0.4\n"
    )
    assert injector.settings(load(tmp_path, ON + text)) == injector.InjectorSettings(
        values_file=Path("/v"),
        interval=2,
        probabilities=(0.6, 0.3, 0.1),
        nominal_threshold=0.8,
        extended_threshold=0.4,
        seed=9,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[uniserver_injector]\nenabled = true", "values_file: must be set"),
        (ON + "probabilities = 0.5, 0.5", "probabilities: needs three"),
        (ON + "probabilities =", "probabilities: needs three"),
        (ON + "probabilities = 0.5, 0.5, 0.5", "add up to 1.5"),
        (ON + "probabilities = 1.5, -0.5, 0", "probabilities: "),
        (ON + "probabilities = nan, 0, 1", "probabilities: "),
        (ON + "interval = 0", "interval: "),
        (ON + "nominal_threshold = 99", "nominal_threshold: "),
        ("[uniserver_sources]\nenabled = edac, edac", "'edac' is listed twice"),
        ("[uniserver_sources]\nenabled = edca", "'edca' is not installed.* edac"),
        ("[uniserver_sources]\nsysfs_root =", "sysfs_root: must name"),
    ],
)
def test_bad_option_is_named(tmp_path: Path, text: str, cause: str) -> None:
    with pytest.raises(BadInput, match=cause):
        options = load(tmp_path, text)
        injector.settings(options)
        reader.linux_sources(sources.settings(options))
