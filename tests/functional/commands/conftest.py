from tests.functional.recovery.conftest import cluster, open_cluster  # noqa: F401
