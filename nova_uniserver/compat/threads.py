"""Older releases run on eventlet, the newest on threads, and one between on either."""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def prefer_threads() -> None:
    """Make Nova use threads where it has the choice. Call it before Nova's import."""
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("nova.monkey_patch")
    # A child would inherit it, and such a release hangs without eventlet.
    if not green():
        os.environ.setdefault("OS_NOVA_DISABLE_EVENTLET_PATCHING", "true")


def green() -> bool:
    """Return whether eventlet has replaced the threads."""
    patcher = sys.modules.get("eventlet.patcher")
    return bool(patcher and patcher.is_monkey_patched("thread"))


def in_a_real_thread(job: Callable[[], T]) -> T:
    """Run the job where it cannot stop eventlet's threads if it hangs in the kernel."""
    if not green():
        return job()
    from eventlet import tpool

    def outcome() -> tuple[Any, Exception | None]:
        # Or the pool would print each traceback.
        try:
            return job(), None
        except Exception as error:
            return None, error

    result: T
    result, error = tpool.execute(outcome)
    if error:
        raise error
    return result
