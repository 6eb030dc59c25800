"""Generated programs, each run with and without a guard, and its figures held against the float32 run."""
