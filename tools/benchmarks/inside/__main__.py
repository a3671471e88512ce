"""Takes a benchmark's name and the file for the result."""

# This import picks eventlet or threads, so it must come before all others.
from nova.cmd import scheduler  # noqa: F401

# isort: split
import json
import sys
from pathlib import Path

from nova import config, objects

from tools.benchmarks.inside import placing, watching
from tools.labcloud import configs

MEASURES = {
    "scheduler": placing.scheduler,
    "preempt": placing.preempt,
    "watch": watching.watch,
}

if __name__ == "__main__":
    _, name, result = sys.argv
    config.parse_args([name], default_config_files=[str(configs.path("nova"))])
    objects.register_all()
    Path(result).write_text(json.dumps(MEASURES[name]()))
