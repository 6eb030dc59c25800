"""The package as users get it: installed outside the checkout, from a wheel and from a git URL."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT, python

PIP = ("-m", "pip", "--disable-pip-version-check", "--quiet")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
ONLY = """
import importlib.metadata as metadata, sys
hidden = {"lightning", "pytorch_lightning", "lightning_fabric", "accelerate", "transformers"} - set(sys.argv[2:])
hidden |= set() if sys.argv[2:] else {"yaml", "safetensors", "numpy"}
sys.modules.update(dict.fromkeys(hidden))
find = metadata.Distribution.from_name
metadata.Distribution.from_name = lambda name: find(f"no-{name}" if name in hidden else name)
import torch, precision_hooks as hooks
assert hooks.__file__.startswith(sys.argv[1]), hooks.__file__
model = torch.nn.Linear(2, 2).bfloat16()
optimizer = torch.optim.SGD(model.parameters())
"""
WAYS = {
    "": """
hooks.validate_param_dtypes(model, torch.bfloat16)
with hooks.compare_to_float32(model) as comparison:
    model(torch.ones(2).bfloat16()).sum().backward()
assert comparison.gradient_cosine > 0.99
hooks.guard_model(model, optimizer, precision="bf16")
""",
    "lightning": """
import lightning
class Task(lightning.LightningModule):
    def training_step(self, batch): ...
    def configure_optimizers(self): return optimizer
task = Task()
task.model = model
lightning.Trainer(precision="bf16-mixed", logger=False, callbacks=[hooks.PrecisionGuard()]).fit(task, [0])
""",
    "accelerate": """
import accelerate
accelerator = accelerate.Accelerator(mixed_precision="bf16")
hooks.guard_accelerator(accelerator)
accelerator.prepare(model, optimizer)
""",
    "accelerate transformers": """
guard = hooks.PrecisionGuard()
import transformers
arguments = transformers.TrainingArguments("out", bf16=True, use_cpu=True, report_to=[])
transformers.Trainer(model, arguments, train_dataset=[{"input": [1.0, 2.0]}], callbacks=[guard]).train()
""",
}


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_each_way_in_works_with_only_its_own_framework(source):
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
    for frameworks, way in WAYS.items():
        Path("check.py").write_text(ONLY + way)
        command = [site / "bin/precision-hooks", "run"] * (frameworks == "lightning")
        result = python(*command, "check.py", site, *frameworks.split(), env={"PYTHONPATH": str(site)})
        assert result.returncode == 1 and "error[param-dtype]: 2 trainable parameters" in result.stderr, result.stderr
