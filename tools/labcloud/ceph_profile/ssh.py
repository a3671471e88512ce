"""SSH between the hosts, which carries libvirt's migrations and Nova's resizes."""

from tools.labcloud.node import Node
from tools.labcloud.plan import CONTROL, HOME

#: Both the hosts' key and that of the user who logs in.
_KEY = HOME / CONTROL / "ssh-key"


def create_key(control: Node) -> None:
    control.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", _KEY])


def start(host: Node) -> None:
    etc = host.home / "ssh"
    etc.mkdir(exist_ok=True)
    (etc / "sshd_config").write_text(
        f"HostKey {_KEY}\nAuthorizedKeysFile {_KEY}.pub\n"
        "AuthenticationMethods publickey\nStrictModes no\n"
        "Subsystem sftp internal-sftp\n"
    )
    (etc / "ssh_config").write_text(f"IdentityFile {_KEY}\nBatchMode yes\n")
    (etc / "ssh_known_hosts").write_text(f"* {_KEY.with_suffix('.pub').read_text()}")
    host.run(["mount", "--bind", etc, "/etc/ssh"])
    # A login must read nothing of the machine's own root.
    host.run(["sed", "-i", "/^root:/c root:*:0:0::/run:/bin/sh", "/etc/passwd"])
    host.run(["mkdir", "-p", "/run/sshd"])
    host.spawn("sshd", ["/usr/sbin/sshd", "-D", "-e"])
    host.await_service("sshd", lambda: host.listens(22))
