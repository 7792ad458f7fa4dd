"""Benchmarks. They need Linux; docs/performance.md has the method and the figures."""
