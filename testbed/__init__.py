"""A mock provider and a proxy launcher on loopback, shared by the tests and the benchmarks."""
