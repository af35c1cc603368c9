"""The benchmarks of large fleets, which `make bench-scale` runs."""
