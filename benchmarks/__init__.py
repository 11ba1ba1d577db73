"""Side-by-side timings. Run them from the project root: python -m benchmarks --help."""
