"""The parts of benchmarks that run on the lab's control node."""
