from tests.functional.recovery.conftest import open_ward, ward  # noqa: F401
