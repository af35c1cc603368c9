"""These benchmarks measure kvatlas beside its peers. docs/performance.md gives the methods."""
