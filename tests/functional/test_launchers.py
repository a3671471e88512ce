import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("service", ["compute", "scheduler"])
def test_a_misspelt_option_in_novas_own_file_refuses_the_start(tmp_path, service):
    path = tmp_path / ".nova" / f"nova-{service}.conf"
    path.parent.mkdir()
    path.write_text("[DEFAULT]\ntransport_url = fake:/\n[uniserver]\ndry-run = true\n")
    result = subprocess.run(
        [Path(sys.executable).with_name(f"nova-uniserver-{service}")],
        env={"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1] == (
        f"Cannot start: {path}: [uniserver] dry-run: no such option; "
        "did you mean dry_run?"
    )
