import subprocess
import sys

import pytest


@pytest.mark.parametrize("start", ["", "import eventlet; eventlet.monkey_patch()"])
def test_a_program_that_hangs_is_given_up(start):
    script = (
        f"{start}\nfrom nova_uniserver import programs\n"
        "print(programs.run(['sleep', '600'], 0.05), end=' ')\n"
        "print(programs.run(['cat'], 60, 'x').stdout)"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"None x\n"
