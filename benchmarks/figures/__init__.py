"""Each module has a `measure`, which takes a `Bench` and yields tables of docs/performance.md."""
