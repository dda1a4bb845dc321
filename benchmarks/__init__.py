"""Benchmarks, run from the checkout. docs/performance.md has the commands."""
