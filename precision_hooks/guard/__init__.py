"""The life of a guard, the same for every framework: its phases, its checks, and how findings are told."""
