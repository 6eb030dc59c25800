"""Usage: python -m integration_tests.simulated_cuda (SCRIPT | -m MODULE) [ARGS]"""

import ctypes
import runpy
import sys

from .build import Unavailable, library


def main(arguments):
    if arguments in ([], ["-m"]):
        sys.exit(__doc__)
    try:
        native = ctypes.PyDLL(str(library()))  # before torch, which asks only once whether there is CUDA
    except Unavailable as reason:
        sys.exit(f"no simulated CUDA device: {reason}")
    from .runtime import install

    install(native)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


main(sys.argv[1:])
