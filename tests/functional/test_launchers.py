import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("service", ["compute", "scheduler"])
def test_a_misspelt_option_refuses_the_start_before_anything_is_called(
    tmp_path, service
):
    path = tmp_path / "nova.conf"
    path.write_text("[DEFAULT]\ntransport_url = fake:/\n[uniserver]\ndry-run = true\n")
    program = Path(sys.executable).with_name(f"nova-uniserver-{service}")
    result = subprocess.run(
        [program, "--config-file", path], capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1] == (
        f"Cannot start: {path}: [uniserver] dry-run: no such option; "
        "did you mean dry_run?"
    )
