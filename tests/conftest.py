"""Settings for every test."""

import hypothesis

# The same examples on every run and machine, and no verdict that depends on load.
hypothesis.settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=50,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("quick")
