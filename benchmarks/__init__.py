"""Benchmarks. They need Linux; docs/benchmarks.md has the method and the figures."""
