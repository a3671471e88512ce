"""The benchmarks. Each starts and stops what it needs."""
