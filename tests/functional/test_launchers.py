import signal
import socket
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


def recovery(tmp_path, text):
    path = tmp_path / "nova.conf"
    path.write_text(text)
    program = Path(sys.executable).with_name("nova-uniserver-recovery")
    return subprocess.Popen(
        [program, "--config-file", path],
        env={"HOME": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [("[uniserver_recovery]\ninterval = soon\n", "interval"), ("", "auth_type")],
)
def test_the_recovery_service_refuses_a_bad_file_in_one_line(tmp_path, text, cause):
    service = recovery(tmp_path, text)
    (line,) = service.communicate()[0].splitlines()
    assert service.returncode == 1
    assert line.startswith("Cannot start: ")
    assert cause in line


def test_the_recovery_service_outlasts_keystone_and_stops_when_told(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        login = (
            "[uniserver_auth]\nauth_type = v3password\nuser_id = u\npassword = p\n"
            f"auth_url = http://127.0.0.1:{deaf.getsockname()[1]}/v3\n"
        )
        with recovery(tmp_path, login) as service:
            try:
                alert = next(line for line in service.stdout if "ALERT" in line)
            finally:
                service.send_signal(signal.SIGTERM)
            service.communicate()
    assert "The recovery service cannot" in alert
    assert service.returncode == 0


@pytest.mark.parametrize("service", ["compute", "scheduler", "recovery"])
@pytest.mark.parametrize(
    "lines",
    ["dry_run = true", "[uniserver]\n  dry_run = true"],
    ids=["group", "indent"],
)
def test_a_dry_run_in_the_wrong_place_refuses_the_start(tmp_path, service, lines):
    path = tmp_path / "nova.conf"
    path.write_text(f"[DEFAULT]\ntransport_url = fake:/\n{lines}\n")
    program = Path(sys.executable).with_name(f"nova-uniserver-{service}")
    result = subprocess.run(
        [program, "--config-file", path],
        env={"HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    last = result.stderr.splitlines()[-1]
    assert last.startswith("Cannot start: ")
    assert str(path) in last
    assert "dry_run" in last
