"""Fuzzers for the parsers. Each takes bytes, and raises only if it has found a fault."""
