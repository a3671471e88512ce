"""Where --plot draws to. It is checked before the work, which can take minutes."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from nova_uniserver.exception import BadInput

FORMATS = (".png", ".svg", ".pdf")


def check_file(file: Path) -> None:
    if file.suffix.lower() not in FORMATS:
        raise BadInput(f"--plot: {file} does not end in {', '.join(FORMATS)}")
    _check_library()
    _check_folder(file.parent)


def prepare_folder(folder: Path) -> None:
    _check_library()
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


def _check_library() -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise BadInput("--plot needs the package matplotlib")
