"""What the guard costs. Run `make bench`; docs/performance.md gives the method and the results."""
