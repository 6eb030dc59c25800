"""A program as plain data: how one is drawn from a seed, written down, read back and made smaller."""

import json
import random
from dataclasses import asdict, dataclass, fields, replace
from importlib.util import find_spec

from .parts import PARTS, TorchaoLayer

# For each setting, the values and their weights. The first is the simplest, and is what shrinking tries.
SETTINGS = {
    "precision": {"bf16-mixed": 5, "bf16-true": 3, "16-mixed": 2, "16-true": 1, "32-true": 2, "64-true": 0.3},
    "shape": {"2x8x16": 6, "4x16x32": 4, "2x64x64": 1, "2x96x272": 0.3},  # batch, tokens, width
    "task": {"regression": 1, "language": 1},
    "compile": {"no": 12, "aot_eager": 5, "eager": 2, "blocks": 1, "step": 1, "autograd": 0.5, "inductor": 0.2},
    "loop": {"training": 6, "evaluation": 2, "both": 2},
    "evaluate": {"no_grad": 2, "inference_mode": 2, "thread": 1},
    "backward": {"once": 8, "accumulated": 2, "twice": 1, "grad": 1, "penalty": 1},
    "optimizer": {"sgd": 3, "adamw": 3, "fused": 1},
    "after_backward": {"nothing": 4, "clip": 1, "log": 1},
    "after_step": {"nothing": 5, "average": 1},
    "lengths": {"equal": 5, "growing": 1},
    "steps": {4: 8, 1: 1, 7: 2, 24: 1},
    "options": {"default": 6, "full": 3, "often": 2, "stop": 1},
    "guarded": {"first": 4, "after_compile": 2, "after_a_step": 1},
    "closed": {"here": 6, "on_a_thread": 1},
}
_TRUE_16_BIT = ("bf16-true", "16-true")


@dataclass(frozen=True)
class Program:
    """`layers` holds the names of parts. A wrapper is a list: its name, and then the layers that it wraps."""

    layers: list
    seed: int = 0  # of the weights, the data and the failure
    precision: str = "bf16-mixed"
    shape: str = "2x8x16"
    task: str = "regression"
    compile: str = "no"
    loop: str = "training"
    evaluate: str = "no_grad"
    backward: str = "once"
    optimizer: str = "sgd"
    after_backward: str = "nothing"
    after_step: str = "nothing"
    lengths: str = "equal"
    steps: int = 4
    options: str = "default"
    guarded: str = "first"
    closed: str = "here"

    @classmethod
    def from_json(cls, text):
        program = cls(**json.loads(text))
        for name, values in SETTINGS.items():
            if getattr(program, name) not in values:
                raise ValueError(f"{name} must be one of {list(values)}, not {getattr(program, name)!r}")
        if unknown := set(program.parts) - set(PARTS):
            raise ValueError(f"there is no part called {', '.join(sorted(unknown))}")
        return program

    def to_json(self):
        return json.dumps({"layers": self.layers, **self._unusual()})

    @property
    def parts(self):
        return list(_names(self.layers))

    @property
    def trains(self):
        return self.loop != "evaluation"

    @property
    def has_16_bit_weights(self):
        return self.precision in _TRUE_16_BIT

    def has(self, trait):
        return any(trait in PARTS[name].traits for name in self.parts)

    def simpler(self):
        """Programs that each differ from this one by one step."""
        for layers in _fewer(self.layers):
            yield replace(self, layers=layers)
        for name, values in SETTINGS.items():
            if getattr(self, name) != (simplest := next(iter(values))):
                yield replace(self, **{name: simplest})

    def __str__(self):
        settings = ", ".join(f"{name}={value}" for name, value in self._unusual().items())
        return "\n".join([f"Program({settings})", *_outline(self.layers, 1)])

    def _unusual(self):
        defaults = {field.name: field.default for field in fields(self)}
        return {name: value for name, value in asdict(self).items() if name != "layers" and value != defaults[name]}


def generate(seed, *, quick=False):
    """`quick` leaves out what takes more than a few seconds."""
    rng = random.Random(seed)
    settings = {name: rng.choices(list(values), list(values.values()))[0] for name, values in SETTINGS.items()}
    if quick:
        settings |= {"shape": "2x8x16", "compile": settings["compile"].replace("inductor", "aot_eager")}
    if settings["precision"] == "16-true":
        settings["optimizer"] = "sgd"  # Adam's epsilon would be zero
    if settings["compile"] != "no" and settings["backward"] in ("twice", "penalty"):
        settings["backward"] = "once"  # compiled code has no second backward pass

    banned = {trait for trait in ("lossy", "fp8", "chooses", "draws") if rng.random() < 0.6}
    if settings["backward"] == "penalty":
        banned.add("opaque")
    if settings["backward"] == "grad":
        banned.add("reentrant")
    if settings["precision"] == "64-true":
        banned.add("fp8")
    return Program(_draw_layers(rng, rng.randint(1, 4), banned, depth=0), seed, **settings)


def _draw_layers(rng, number, banned, depth):
    allowed = {name: part for name, part in PARTS.items() if not part.traits & banned and _is_installed(part)}
    layers = []
    for _ in range(number):
        wraps = depth < 2 and rng.random() < 0.3
        name = rng.choice([name for name, part in allowed.items() if part.is_wrapper == wraps])
        if not wraps:
            layers.append(name)
            continue
        banned_inside = set(banned)
        if "transforms" in allowed[name].traits:
            banned_inside |= {"opaque", "stateful"}
        if "recomputes" in allowed[name].traits:
            banned_inside.add("stateful")
        layers.append([name, *_draw_layers(rng, rng.randint(1, 2), banned_inside, depth + 1)])
    return layers


def _is_installed(part):
    return not issubclass(part.build, TorchaoLayer) or find_spec("torchao") is not None


def _names(layers):
    for layer in layers:
        yield from [layer] if isinstance(layer, str) else _names(layer)


def _outline(layers, depth):
    for layer in layers:
        name, *inner = [layer] if isinstance(layer, str) else layer
        yield "    " * depth + name
        yield from _outline(inner, depth + 1)


def _fewer(layers):
    for index, layer in enumerate(layers):
        before, after = layers[:index], layers[index + 1 :]
        if before or after:
            yield [*before, *after]
        if not isinstance(layer, str):
            name, *inner = layer
            yield [*before, *inner, *after]
            for fewer in _fewer(inner):
                yield [*before, [name, *fewer], *after]
        elif layer != "Mlp":
            yield [*before, "Mlp", *after]
