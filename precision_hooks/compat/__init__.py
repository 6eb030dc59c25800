"""Every private name of torch's that the package uses, and all patching. tests/compat has a contract test for each."""
