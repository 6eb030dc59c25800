"""Every private name of torch's that the package uses, and the means of patching, with the list of all patches.

tests/compat has a contract test for each name.
"""
