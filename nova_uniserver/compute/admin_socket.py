"""The socket through which commands on a host reach its running service.

Each call is one line of JSON, and so is its answer. Only the service's user and root
can open it.
"""

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from nova_uniserver.exception import BadInput

Message = Mapping[str, Any]

SUFFIX = ".socket"
_MAX_BYTES = 2**20
# Seconds. A reset waits for the poll that is under way.
_CALLER_TIMEOUT, _ANSWER_TIMEOUT = 5.0, 60.0


class AdminSocket:
    def __init__(self, path: Path, answer: Callable[[Message], Message]) -> None:
        self._path, self._answer = path, answer
        self._listener: socket.socket | None = None
        self._not_waiting = threading.Event()
        self._not_waiting.set()

    def open(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        try:
            with _address(self._path) as address:
                listener.bind(address)
            # Nobody can connect before it listens.
            self._path.chmod(0o600)
            listener.listen()
        except OSError:
            listener.close()
            raise
        self._listener = listener

    def serve(self) -> float:
        """Wait for one call and answer it."""
        if self._listener is None:
            self.open()
        assert self._listener is not None
        self._not_waiting.clear()
        try:
            caller, _ = self._listener.accept()
        except OSError:
            if self._listener.fileno() < 0:
                return 0
            raise
        finally:
            self._not_waiting.set()
        caller.settimeout(_CALLER_TIMEOUT)
        # A caller that goes away, or says nothing, is no fault of the service.
        with caller, contextlib.suppress(OSError, json.JSONDecodeError, UnicodeError):
            request = _receive(caller)
            try:
                _send(caller, {"result": self._answer(request)})
            except BadInput as error:
                _send(caller, {"error": str(error)})
        return 0

    def close(self) -> None:
        if self._listener:
            # Only a call ends a thread's wait for one.
            with contextlib.suppress(OSError), _connected(self._path):
                # Or eventlet would go on watching the number of a closed file.
                self._not_waiting.wait(_CALLER_TIMEOUT)
                self._listener.close()


def call(path: Path, request: Message) -> Message:
    """Send a command to the host's service, and return its result."""
    try:
        with _connected(path) as service:
            _send(service, request)
            answer = _receive(service)
    except (FileNotFoundError, ConnectionRefusedError):
        raise BadInput(
            f"{path}: nova-uniserver-compute does not listen here; is it running, and "
            "is this its configuration?"
        ) from None
    except PermissionError:
        raise BadInput(f"{path}: only root and the service's user may use it") from None
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: no answer; see the service's log: {error}") from None
    if "error" in answer:
        raise BadInput(answer["error"])
    return dict(answer["result"])


@contextlib.contextmanager
def _connected(path: Path) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as end:
        end.settimeout(_ANSWER_TIMEOUT)
        with _address(path) as address:
            end.connect(address)
        yield end


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    """Yield a short address for the path. A socket's address holds only 107 bytes."""
    folder = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{folder}/{path.name}"
    finally:
        os.close(folder)


def _send(end: socket.socket, message: Message) -> None:
    end.sendall(json.dumps(message).encode() + b"\n")


def _receive(end: socket.socket) -> Any:
    with end.makefile("rb") as file:
        return json.loads(file.readline(_MAX_BYTES))
