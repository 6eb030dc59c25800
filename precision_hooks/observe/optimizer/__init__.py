"""What an optimizer does to 16-bit weights, found out on samples and on tiny copies of it."""
