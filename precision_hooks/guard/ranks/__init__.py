"""How the ranks share their findings, and stop together."""
