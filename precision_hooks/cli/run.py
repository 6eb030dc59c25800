"""The commands. Exit 1 for findings or a tolerance that is not met, 2 for bad usage, else the script's own status."""

import argparse
import json
import math
import os
import re
import sys
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .. import __version__
from ..adapters import launched
from ..compat.patching import PROCESS
from ..enforce import gaudi
from ..errors import PrecisionError, PrecisionValueError, unknown
from ..policy.ops import read_ops
from ..util.files import PAGE, PLAN, REPORT, check_writable
from ..util.names import printable
from . import script
from .config import read_config

_COMMANDS = {
    "run": "run an unchanged PyTorch, Lightning, Accelerate or transformers script under the guard",
    "compare": "run an unchanged script through its first backward pass, and show how far that is from float32",
    "recommend": "try precisions and float32 modules on the first call of an unchanged script's model",
    "doctor": "show what this machine's devices can do",
    "explain": "print a rule's page, or list the rules",
}
_OP_LISTS = ("fp32_ops", "low_precision_ops")
_REPEATABLE = ("exclude", "keep_fp32", "fp32_modules", "severity", *_OP_LISTS)
_TOLERANCES = ("tolerance", "gradient_tolerance")
_OUTPUTS = {"html": PAGE, "write": PLAN, "report_path": REPORT}
# Each command's flags that are no options of the guard's.
_OWN_FLAGS = {"run": (), "compare": ("html", *_TOLERANCES), "recommend": ("html", *_TOLERANCES, "precisions", "write")}
_SWITCHES = ("stop_on_non_finite", "log_findings")


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    try:
        if arguments[:1] not in (["run"], ["compare"], ["recommend"]):
            return _inform(arguments)
        start = _prepare_run(arguments[0], arguments[1:])
    except PrecisionValueError as error:
        print(f"precision-hooks: error: {printable(str(error))}", file=sys.stderr)
        return 2
    return start()


def _inform(arguments: list[str]) -> int:
    if arguments and not arguments[0].startswith("-") and arguments[0] not in _COMMANDS:
        raise unknown("command", arguments[0], _COMMANDS)
    parser = argparse.ArgumentParser(
        prog="precision-hooks", description="The precision you asked for is the one you get."
    )
    parser.add_argument("--version", action="version", version=f"precision-hooks {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, text in _COMMANDS.items()}
    parsers["doctor"].add_argument("--json", action="store_true", help="print JSON")
    parsers["explain"].add_argument("rule", nargs="?", metavar="RULE")
    asked = parser.parse_args(arguments)
    if asked.command == "doctor":
        from . import doctor

        found = doctor.examine()
        print(json.dumps(found, indent=2) if asked.json else doctor.render(found))
    else:
        from ..rules import explain, summary

        print(summary() if asked.rule is None else explain(asked.rule))
    return 0


def _prepare_run(command: str, arguments: list[str]) -> Callable[[], int]:
    flags, target = _split(arguments)
    if find_spec("habana_frameworks"):
        _hand_lists_to_gaudi(flags)
    if "help" in flags:
        return lambda: _print_help(command)
    own = {name: flags.pop(name) for name in _OWN_FLAGS[command] if name in flags}
    outputs = {name: Path(own[name][-1]).expanduser().absolute() for name in _OUTPUTS if name in own}
    tolerances = {name: _tolerance(name, own[name][-1]) for name in _TOLERANCES if name in own}
    if command == "recommend":
        from .recommend import Recommender

        words = [*_words_of(flags), *target]
        recommender = Recommender(
            words, own.get("precisions", []), outputs.get("html"), outputs.get("write"), **tolerances
        )
    layers = _checked_layers(flags, command)
    is_module = target[:1] == ["-m"]
    if is_module:
        target = target[1:]
    if not target:
        raise PrecisionValueError(
            f"{command} needs a script, or -m and a module; see `precision-hooks {command} --help`"
        )
    from ..adapters.accelerate.accelerator import guard_every_accelerator
    from ..adapters.pytorch.autoguard import LoopFinder
    from ..compat.units import CHOOSERS
    from ..enforce.sharded import UnitChooser
    from ..options import parse_options
    from ..rules import RULES
    from ..trace.replay import NEW_GRAPHS

    options = parse_options(*layers, rules=RULES)
    _check_outputs((outputs | {"report_path": options.report_path}) if options.report_path else outputs)
    run_script = script.prepare(target[0], target[1:], is_module=is_module)
    if command == "recommend":
        recommender.listen()
    guard_every_accelerator()
    PROCESS.listen(NEW_GRAPHS, PROCESS)  # a script may warm its model up before any guard exists
    loops = LoopFinder()
    if options.keep_fp32 or options.fp32_modules:
        launched.until_claimed.listen(CHOOSERS, UnitChooser(options))  # a plain script shards before it has a guard
    if command == "recommend":
        return lambda: recommender.run(run_script, layers)
    if command == "compare":
        from .compare import compare_script

        return lambda: compare_script(run_script, layers, outputs.get("html"), **tolerances)
    return lambda: _run(run_script, layers) or int(loops.has_failed())


def _words_of(flags: dict[str, list[str]]) -> list[str]:
    """Those that hold for every plan. A plan has its own precision, and all of the float32 modules."""
    kept = {name: values for name, values in flags.items() if name not in ("precision", "fp32_modules")}
    return [word for name, values in kept.items() for value in values for word in (_flag(name), value)]


def _tolerance(name: str, text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise PrecisionValueError(f"{_flag(name)} must be a number above 0, such as 0.05, not {text!r:.60}")
    return value


def _check_outputs(outputs: dict[str, Path]) -> None:
    """Before the script runs. Only rank 0 writes them."""
    if os.environ.get("RANK", "0") != "0":
        return
    taken: dict[str, str] = {}
    for name, path in outputs.items():
        check_writable(path, _OUTPUTS[name])
        first = taken.setdefault(os.path.realpath(path), name)
        if first != name:
            raise PrecisionValueError(
                f"{_flag(first)} and {_flag(name)} both name {str(path)!r}; give each its own file"
            )


def _split(arguments: list[str]) -> tuple[dict[str, list[str]], list[str]]:
    """Our flags, and the script with its own. Each flag takes one value, which a switch may leave out."""
    flags: dict[str, list[str]] = {}
    rest = list(arguments)
    while rest and rest[0].startswith("-") and rest[0] not in ("-m", "--"):
        flag, has_value, value = rest.pop(0).partition("=")
        if flag in ("-h", "--help"):
            return {"help": []}, []
        if not has_value and flag.lstrip("-").replace("-", "_") in _SWITCHES:
            is_given = "".join(rest[:1]).lower() in ("true", "false", "yes", "no", "on", "off")
            has_value, value = ("=", rest.pop(0)) if is_given else ("=", "true")
        if not has_value and (not rest or rest[0].startswith("--")):
            raise PrecisionValueError(f"{flag} needs a value; the script's own flags go after its name")
        flags.setdefault(flag.lstrip("-").replace("-", "_"), []).append(value if has_value else rest.pop(0))
        while flag == "--precisions" and rest and re.fullmatch(r"fp8|(bf|fp)?\d\d(-\w+)?", rest[0]):
            flags["precisions"].append(rest.pop(0))
    return flags, rest[1:] if rest[:1] == ["--"] else rest


def _checked_layers(flags: dict[str, list[str]], command: str) -> list[dict[str, Any]]:
    """The file's options, then the flags', in a form that still holds after the script changes its folder."""
    from ..guard.ranks.sync import timeout_seconds
    from ..options import OPTIONS, parse_option, parse_options
    from ..rules import RULES

    for name in flags:
        if name not in OPTIONS and name != "config":
            raise unknown("flag", _flag(name), map(_flag, ("config", *_OWN_FLAGS[command], *OPTIONS)))
    layers = [
        read_config(path, lambda name, value: parse_option(name, value, RULES)) for path in flags.get("config", ())
    ]
    layers.append({name: v if name in _REPEATABLE else v[-1] for name, v in flags.items() if name != "config"})
    if "severity" in flags:
        pairs = [pair.partition("=") for value in flags["severity"] for pair in value.split(",")]
        if not all(has_level for _, has_level, _ in pairs):
            raise PrecisionValueError("--severity takes RULE=LEVEL, as in --severity lost-updates=off")
        layers[-1]["severity"] = {rule: level for rule, _, level in pairs}
    options = parse_options(*layers, rules=RULES)
    timeout_seconds()
    resolved = {name: getattr(options, name) for name in _OP_LISTS} | {"report_path": str(options.report_path)}
    return [{name: resolved.get(name, value) for name, value in layer.items()} for layer in layers]


def _hand_lists_to_gaudi(flags: dict[str, list[str]]) -> None:
    """Before anything imports torch."""
    given: dict[str, Any] = {}
    for layer in (*(read_config(path, lambda name, value: None) for path in flags.get("config", ())), flags):
        given |= layer
    wide, low = ([op.name for op in read_ops(given.get(name))] for name in _OP_LISTS)
    if wide or low:
        gaudi.hand_over(wide, low)


def _run(run_script: Callable[[], None], layers: list[dict[str, Any]]) -> int:
    from ..guard.console import say

    with tempfile.TemporaryDirectory(prefix="precision_hooks-") as folder:
        marker = Path(folder, "guarded")
        launched.announce(layers, marker)
        try:
            try:
                run_script()
            except SystemExit as end:
                if end.code not in (None, 0):
                    raise
            for handle in launched.handles:
                if handle.report.models:
                    handle.close()
        except PrecisionError as error:
            if not error.printed:
                say(str(error) if error.report else f"precision-hooks: error: {error}")
            return 2 if isinstance(error, PrecisionValueError) and not error.report else 1
        finally:
            for handle in launched.handles:
                handle.abandon(run_died=True)  # only then is one still open
        if not marker.exists() and os.environ.get("RANK", "0") == "0":
            _say_nothing_was_guarded()
            return int(launched.options_over({}).fail_on in ("warning", "unchecked"))
    return 0


def _say_nothing_was_guarded() -> None:
    from ..guard.console import Console, say
    from ..report import Report

    reason = "no model was guarded: none ran under no_grad, or was given to an optimizer, a Trainer or an Accelerator"
    say(f"precision_hooks: {reason}")
    Console(Report(not_checked=[f"every rule: {reason}"]), launched.options_over({}).report_path, rank=0).save()


def _print_help(command: str) -> int:
    from ..options import OPTIONS

    parser = argparse.ArgumentParser(
        f"precision-hooks {command}", "%(prog)s [FLAGS] (SCRIPT | -m MODULE) [ARGS]", _COMMANDS[command]
    )
    if command == "recommend":
        default = "default: the script's, bf16-mixed and 16-mixed"
        parser.add_argument("--precisions", metavar="P", nargs="+", help=f"those to try, fp8 too; {default}")
        parser.add_argument("--write", metavar="FILE", help="save the best plan that `run --config` can apply")
    if command != "run":
        largest = "the largest error to allow"
        parser.add_argument("--tolerance", metavar="X", help=f"{largest} in the output: in nats, or else relative")
        parser.add_argument("--gradient-tolerance", metavar="X", help=f"{largest} in the gradient: 0.05 is 5%%")
        parser.add_argument("--html", metavar="FILE", help="also write the result as one self-contained page")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of options; flags beat it")
    for name, option in OPTIONS.items():
        notes = []
        if name in _REPEATABLE:
            notes.append("may be repeated")
        if option["changes"]:
            notes.append("changes the run")
        if option["default"] not in (None, (), {}):
            notes.append(f"default: {str(option['default']).lower()}")
        metavar = "RULE=LEVEL" if name == "severity" else "VALUE"
        how: Any = {"nargs": "?", "metavar": "true|false"} if name in _SWITCHES else {"metavar": metavar}
        parser.add_argument(_flag(name), **how, help="; ".join([option["help"], *notes]))
    parser.print_help()
    return 0


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
