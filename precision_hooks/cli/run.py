"""The commands. Exit 1 for findings, 2 for bad usage, else the script's own status."""

import argparse
import json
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
from ..util.files import check_writable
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
    html = Path(flags.pop("html")[-1]).expanduser().absolute() if command != "run" and "html" in flags else None
    if html and os.environ.get("RANK", "0") == "0":
        check_writable(html)
    if command == "recommend":
        from .recommend import Recommender

        recommender = Recommender(flags, html, target)
    layers = _checked_layers(flags)
    is_module = target[:1] == ["-m"]
    if not (target := target[is_module:]):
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

    run_script = script.prepare(target[0], target[1:], is_module=is_module)
    guard_every_accelerator()
    PROCESS.listen(NEW_GRAPHS, PROCESS)  # a script may warm its model up before any guard exists
    loops = LoopFinder()
    if (options := parse_options(*layers, rules=RULES)).keep_fp32 or options.fp32_modules:
        launched.until_claimed.listen(CHOOSERS, UnitChooser(options))  # a plain script shards before it has a guard
    if command == "recommend":
        return lambda: recommender.run(run_script, layers)
    if command == "compare":
        from .compare import compare_script

        return lambda: compare_script(run_script, layers, html)
    return lambda: _run(run_script, layers) or int(loops.has_failed())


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
        while flag == "--precisions" and rest and re.fullmatch(r"(bf|fp)?\d\d(-\w+)?", rest[0]):
            flags["precisions"].append(rest.pop(0))
    return flags, rest[rest[:1] == ["--"] :]


def _checked_layers(flags: dict[str, list[str]]) -> list[dict[str, Any]]:
    """The file's options, then the flags', in a form that still holds after the script changes its folder."""
    from ..guard.ranks.sync import timeout_seconds
    from ..options import OPTIONS, parse_option, parse_options
    from ..rules import RULES

    for name in flags:
        if name not in OPTIONS and name != "config":
            raise unknown("flag", _flag(name), map(_flag, ("config", *OPTIONS)))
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
    if options.report_path and os.environ.get("RANK", "0") == "0":
        check_writable(options.report_path)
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
        parser.add_argument("--precisions", metavar="P", nargs="+", help="default: the script's, bf16-mixed, 16-mixed")
        parser.add_argument("--tolerance", metavar="X", help="the largest error to allow: in nats, or else relative")
        parser.add_argument("--write", metavar="FILE", help="save the best plan that `run --config` can apply")
    if command != "run":
        parser.add_argument("--html", metavar="FILE", help="also write the result as one self-contained page")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of options; flags beat it")
    for name, option in OPTIONS.items():
        notes = ["may be repeated"] * (name in _REPEATABLE) + ["changes the run"] * option["changes"]
        metavar = "RULE=LEVEL" if name == "severity" else "VALUE"
        notes += [f"default: {str(option['default']).lower()}"] * (option["default"] not in (None, (), {}))
        how: Any = {"nargs": "?", "metavar": "true|false"} if name in _SWITCHES else {"metavar": metavar}
        parser.add_argument(_flag(name), **how, help="; ".join([option["help"], *notes]))
    parser.print_help()
    return 0


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
