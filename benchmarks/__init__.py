"""Benchmarks, each run as `python -m benchmarks.NAME`. docs/benchmarks.md and docs/performance.md have the figures."""
