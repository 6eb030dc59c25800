"""From which gap on two float32 runs are different."""

from .pairs import RunPair

SAME = 2e-5  # relative. Sound pairs of pretrained models stay within a tenth of it
_NOTICEABLE = 4e-6  # once two runs are known to differ, a gap this large may be where that starts
_TIMES_THE_NOISE = 8  # another order of summation moves a result by more than a nudge of its last bits does
_MOST_NOISE = 1e-3  # in the forward pass. More is a choice that the nudge has changed, and no rounding
MOST_LIMIT = _TIMES_THE_NOISE * _MOST_NOISE


class Limits:
    """`noise` is the reference against itself with nudged last bits. It raises the limit where a model amplifies."""

    def __init__(self, noise: RunPair | None = None) -> None:
        self._modules: dict[str, float] = {}
        self._module_gradients: dict[str, float] = {}
        self._outputs = noise.outputs if noise else {}
        self._leaves = {name: each.relative for name, each in noise.gradients.items()} if noise else {}
        for pair in noise.pairs if noise else ():
            gradients = [*pair.output_gradients, *pair.compare(lambda call: call.passed_back).values()]
            worst = max((each.relative for each in gradients), default=0.0)
            self._modules[pair.name] = max(self._modules.get(pair.name, 0.0), pair.gap or 0.0)
            self._module_gradients[pair.name] = max(self._module_gradients.get(pair.name, 0.0), worst)

    def of_module(self, name: str, *, finest: bool = False) -> float:
        return _limit(min(self._modules.get(name, 0.0), _MOST_NOISE), finest)

    def of_output(self, path: str) -> float:
        return _limit(min(self._outputs.get(path, 0.0), _MOST_NOISE), False)

    def of_module_gradient(self, name: str) -> float:
        return _limit(self._module_gradients.get(name, 0.0), False)

    def of_leaf(self, name: str) -> float:
        return _limit(self._leaves.get(name, 0.0), False)


def _limit(noise: float, finest: bool) -> float:
    return max(_NOTICEABLE if finest else SAME, _TIMES_THE_NOISE * noise)
