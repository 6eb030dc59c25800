"""Builds the library once for each version of its source and of torch. It never imports torch."""

import hashlib
import os
import runpy
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).resolve().parent
CACHE = SOURCE / "build"
TORCH_VERSIONS = ("2.13",)  # it implements torch's C++ interfaces, which change with each release


class Unavailable(Exception):
    """There can be no simulated device here, for the reason given."""


def library():
    """The path of the built library."""
    torch = Path(find_spec("torch").origin).parent
    version = runpy.run_path(str(torch / "version.py"))
    check_torch(version)
    sources = [file.read_text() for file in sorted(SOURCE.iterdir()) if file.suffix in (".cpp", ".h")]
    inputs = repr((sources, compiler_flags(torch), version["__version__"], version["git_version"]))
    built = CACHE / f"{hashlib.sha256(inputs.encode()).hexdigest()[:16]}.so"
    CACHE.mkdir(exist_ok=True)
    with FileLock(CACHE / "lock"):
        if not built.exists():
            draft = built.with_suffix(".draft")  # a build that is interrupted must not count
            run("build", find_compiler(), SOURCE / "library.cpp", "-o", draft, *compiler_flags(torch))
            run("load", sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", draft)
            draft.replace(built)
    return built


def check_torch(version):
    if sys.platform != "linux":
        raise Unavailable("it is built on Linux only")
    if version["cuda"] or version["hip"]:
        raise Unavailable("it needs a CPU build of torch, and this one has CUDA code of its own")
    if ".".join(version["__version__"].split(".")[:2]) not in TORCH_VERSIONS:
        raise Unavailable(f"it fits torch {' and '.join(TORCH_VERSIONS)}, and this is {version['__version__']}")


def find_compiler():
    name = os.environ.get("CXX", "c++")
    if not (path := shutil.which(name)):
        raise Unavailable(f"it needs a C++ compiler, and there is no {name}")
    return path


def compiler_flags(torch):
    linking = ["-shared", "-fPIC", f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    return ["-std=c++20", "-O0", "-isystem", f"{torch}/include", *linking]


def run(action, *command):
    try:
        subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    except (subprocess.SubprocessError, OSError) as error:
        details = getattr(error, "stderr", None) or error
        raise Unavailable(f"its library does not {action}: {str(details)[:2000]}") from None
