"""Benchmarks. `python -m benchmarks --help` lists the cases for cutting chips."""
