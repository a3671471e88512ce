"""Ends a start that a mistake has stopped, with one line instead of a traceback.

Nothing heavy may be imported here before Nova has picked eventlet or threads.
"""

import contextlib
import sys
from collections.abc import Iterator

from nova_uniserver.exception import BadInput


@contextlib.contextmanager
def in_one_line() -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        sys.exit(f"Cannot start: {error}")
    except Exception as error:
        from oslo_config import cfg

        from nova_uniserver.conf import files

        if isinstance(error, cfg.ConfigFileParseError):
            sys.exit(f"Cannot start: {files.explain(error)}")
        raise
