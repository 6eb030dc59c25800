import argparse
import platform
from importlib import import_module
from pathlib import Path

import torch
from accelerate.state import AcceleratorState

from .matmuls import speed_up_emulated
from .timing import settle_down

NAMES = sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))
MODULES = {name: import_module(f"benchmarks.{name}") for name in NAMES}
BENCHMARKS = {name: module.run for name, module in MODULES.items() if hasattr(module, "run")}

parser = argparse.ArgumentParser("python -m benchmarks")
parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of {', '.join(BENCHMARKS)}; all by default")
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
arguments = parser.parse_args()
if unknown := set(arguments.names) - set(BENCHMARKS):
    parser.error(f"unknown benchmark {unknown.pop()}")

settle_down()
print(f"torch {torch.__version__}, Python {platform.python_version()}, {arguments.device}, one thread")
if arguments.device == "cpu" and speed_up_emulated():
    print("bf16 is emulated here, so 16-bit matmuls and attention compute in float32 and round their results")
for name in arguments.names or BENCHMARKS:
    print(f"\n{name}")
    AcceleratorState._reset_state(True)  # it would hold on to the precision of the benchmark before
    for row, result in BENCHMARKS[name](arguments.device):
        print(f"  {row:58} {result}", flush=True)
