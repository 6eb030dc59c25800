"""The package as users get it: installed outside the checkout, from a wheel and from a git URL."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, python

PIP = ("-m", "pip", "--disable-pip-version-check", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
THREE_WAYS = """
import sys, torch, precision_hooks
assert precision_hooks.__file__.startswith(sys.argv[1]), precision_hooks.__file__

class TorchAlone:
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("lightning", "pytorch_lightning", "accelerate", "transformers", "yaml"):
            raise ImportError(name)

sys.meta_path.insert(0, TorchAlone())
precision_hooks.validate_param_dtypes(torch.nn.Linear(2, 2), torch.float32)
del sys.meta_path[0]

import lightning
class Task(lightning.LightningModule):
    def training_step(self, batch): ...
    def configure_optimizers(self): return torch.optim.SGD(self.parameters())

task = Task()
task.layer = torch.nn.Linear(2, 2).bfloat16()
try:
    lightning.Trainer(precision="bf16-mixed", logger=False, callbacks=[precision_hooks.PrecisionGuard()]).fit(task, [0])
except precision_hooks.PrecisionError:
    print("lightning stopped")

import accelerate
accelerate.Accelerator(mixed_precision="bf16").prepare(task.layer, task.configure_optimizers())
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_all_three_ways_in_work(source):
    shutil.copytree(ROOT / "precision_hooks", "source/precision_hooks", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    if source == "wheel":
        built = python(*PIP, "wheel", *OFFLINE, "./source")
        assert built.returncode == 0, built.stderr
        (package,) = Path().glob("*.whl")
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Add the package"]):
            subprocess.run(["git", *command], cwd="source", check=True, capture_output=True, timeout=60)
        package = f"git+{Path('source').resolve().as_uri()}"
    site = Path("site").resolve()
    installed = python(*PIP, "install", *OFFLINE, "--target", site, package)
    assert installed.returncode == 0 and (site / "precision_hooks/py.typed").exists(), installed.stderr
    Path("check.py").write_text(THREE_WAYS)
    result = python(site / "bin/precision-hooks", "run", "check.py", site, env={"PYTHONPATH": str(site)})
    assert (result.returncode, result.stdout.splitlines()[-1:]) == (1, ["lightning stopped"]), result.stderr
    assert "error[param-dtype]: 2 trainable parameters" in result.stderr
