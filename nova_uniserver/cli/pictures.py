"""Checks the target of --plot before minutes of work, and saves the figures."""

import os
from pathlib import Path
from typing import Any

from nova_uniserver.cli import arguments
from nova_uniserver.exception import BadInput

FORMATS = (".png", ".svg", ".pdf")


def check_file(file: Path) -> None:
    if file.suffix.lower() not in FORMATS:
        raise BadInput(f"--plot: {file} does not end in {', '.join(FORMATS)}")
    arguments.require("--plot", "plot", "matplotlib")
    _check_folder(file.parent)


def prepare_folder(folder: Path) -> None:
    arguments.require("--plot", "plot", "matplotlib")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"--plot: {folder}: {error.strerror}") from None
    _check_folder(folder)


def save(figure: Any, file: Path) -> None:
    try:
        figure.savefig(file)
    except OSError as error:
        raise BadInput(f"--plot: {file}: {error.strerror}") from None


def _check_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise BadInput(f"--plot: {folder} is not a directory")
    if not os.access(folder, os.W_OK):
        raise BadInput(f"--plot: {folder} is not writable")
