"""Runs a function in a forked process, so that its crash, its hang and its changes to torch end with it."""

import faulthandler
import multiprocessing
import os
import pickle
import resource
import signal
import tempfile
import traceback
from typing import Any, NamedTuple

_FRAMES = 12  # of a traceback


class Ended(NamedTuple):
    """Either a `value`, or a `problem` in one line with its `details`."""

    value: Any = None
    problem: str = ""
    details: str = ""


def isolated(function, *args, seconds=120, **kwargs):
    """A process may use `seconds` of CPU time, and on a busy machine five times that on the clock."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        child = (theirs, output.fileno(), seconds, lambda: function(*args, **kwargs))
        process = multiprocessing.get_context("fork").Process(target=_serve, args=child)
        process.start()
        theirs.close()
        try:
            if ours.poll(5 * seconds):
                return pickle.loads(ours.recv_bytes())
            os.kill(process.pid, signal.SIGXCPU)
        except EOFError:
            pass
        finally:
            process.join(5)
            process.kill()
            process.join()
            ours.close()
        output.seek(0)
        problem = "it hangs" if process.exitcode == -signal.SIGXCPU else f"its process ends with {process.exitcode}"
        return Ended(problem=problem, details=output.read()[-4000:])


def _serve(pipe, output, seconds, function):
    for stream in (1, 2):
        os.dup2(output, stream)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds + 5))
    faulthandler.enable(2)
    faulthandler.register(signal.SIGXCPU, 2, chain=True)
    try:
        ended = Ended(function())
    except Exception as error:
        summary = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
        ended = Ended(problem=summary, details=traceback.format_exc(limit=-_FRAMES))
    pipe.send_bytes(pickle.dumps(ended))  # `send` would share the memory of tensors, which ends with this process
    os._exit(0)
