"""The float32 shadow: every op runs a second time on float32 shadows of its arguments, and the results are compared."""
