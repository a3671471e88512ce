"""A pytest plug-in that applies testpaths from any working directory.

Given no path outside the project's top folder, pytest would search the working
directory. Changing directory first would break relative arguments.
"""

import pytest


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config, args: list[str]) -> None:
    given = early_config.known_args_namespace.file_or_dir
    if not given:
        for name in early_config.getini("testpaths"):
            given.append(str(early_config.rootpath / name))
        args.extend(given)
