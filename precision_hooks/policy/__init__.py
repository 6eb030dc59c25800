"""What a precision is, what a device can run, and the global settings that go with it."""
