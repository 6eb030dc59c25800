"""Records a block of code, for whoever has no guard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from ..compat.walk import places
from ..errors import PrecisionValueError
from ..shadow.recorder import FullRecorder, Recorder, ScriptRecorder
from ..shadow.recording import Recording
from ..trace.listeners import Listener, Listeners, Pass, PassKind
from ..trace.modules import ModuleIndex
from ..trace.session import TraceSession


class BlockRecorder:
    """All that runs between `start` and `finish`, as one pass. Without a model, it is a whole script."""

    def __init__(self, model: nn.Module | None, listeners: Sequence[Listener] = (), *, full: bool = True) -> None:
        """The `listeners` hear the same events. Unless it is `full`, it shadows as lightly as a guard does."""
        modules = ModuleIndex({}) if model is None else ModuleIndex.of(model)
        self.label = next((named.model for named in modules.names.values()), None)
        self._session = TraceSession(modules, Listeners(Listener, self._note_failure))
        self._model = model  # held, so that no other module takes the `id` of one of its own
        self._listeners, self._is_full = list(listeners), full
        self._recorder: Recorder | None = None
        self._recording: Recording | None = None
        self._failure: Exception | None = None

    @property
    def blind_spots(self) -> list[str]:
        """Why some ops were not seen."""
        return self._session.blind_spots

    @property
    def recording(self) -> Recording:
        if self._recording is None:
            raise PrecisionValueError("there is no recording until the block has ended")
        return self._recording

    @property
    def device_type(self) -> str:
        return "cpu" if self._recorder is None else self._recorder.device_type

    def weight_dtype(self) -> torch.dtype | None:
        """That of the largest weight of the model, or of a script's models that train. Ask before it ends."""
        modules = self._session.modules
        found = [
            model for model in modules.unregistered_modules.values() if modules.is_guarded(modules.names.get(id(model)))
        ]
        weights = (
            weight for model in (found if self._model is None else [self._model]) for weight in model.parameters()
        )
        largest = max((each for each in weights if not nn.parameter.is_lazy(each)), key=torch.numel, default=None)
        return None if largest is None else largest.dtype

    def start(self) -> None:
        try:
            self._session.listeners.keep(self._listeners)
            current = self._session.__enter__().start_pass(PassKind.TRAINING)
            self._recorder = self._recorder_for(current)
            self._session.listeners.keep([self._recorder, *self._listeners])
        except BaseException:
            self.close()
            raise

    def stop_tracing(self) -> None:
        self._session.close()

    def finish(self, *, has_failed: bool = False) -> Recording:
        """Raises what went wrong inside the shadow, if anything did."""
        try:
            self.stop_tracing()
            if self._failure or not self._recorder:
                raise self._failure or PrecisionValueError("it has not been started")
            self._recording = self._recorder.finish(has_failed=has_failed)
            return self._recording
        finally:
            self.close()

    def close(self) -> None:
        self.stop_tracing()
        self._session.listeners.keep([])
        self._session.modules.unregistered_modules.clear()
        self._model, self._recorder, self._listeners = None, None, []

    def _recorder_for(self, current: Pass) -> Recorder:
        if self._model is None:
            return ScriptRecorder(current)
        if not self._is_full:
            return Recorder(current)
        recorder = FullRecorder(current, many_passes=True)
        recorder.gradients.learn_names(place.module for place in places(self._model))
        return recorder

    def _note_failure(self, listeners: Sequence[Listener], error: Exception) -> None:
        self._failure = self._failure or error


@contextmanager
def record_pass(model: nn.Module) -> Iterator[BlockRecorder]:
    """After the block, `.recording` is there."""
    recorder = BlockRecorder(model)
    recorder.start()
    try:
        yield recorder
        recorder.finish()
    finally:
        recorder.close()
