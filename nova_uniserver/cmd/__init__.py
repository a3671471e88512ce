"""Launchers."""

import warnings

# Some releases of oslo.utils import it only to see whether it is there.
warnings.filterwarnings("ignore", r"\s*Eventlet is deprecated", module="oslo_utils")
