"""Runs the example on a loopback cluster: `python -m tests.cluster.harness`."""
