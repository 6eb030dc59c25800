"""Records a block of code in full, for whoever has no guard."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from ..compat.walk import places
from ..errors import PrecisionValueError
from ..shadow.recorder import FullRecorder, ScriptRecorder
from ..shadow.recording import Recording
from ..trace.listeners import Listener, Listeners, PassKind
from ..trace.modules import ModuleIndex
from ..trace.session import TraceSession


class BlockRecorder:
    """All that runs between `start` and `finish`, as one pass. Without a model, it is a whole script."""

    def __init__(self, model: nn.Module | None, listeners: Sequence[Listener] = ()) -> None:
        """The `listeners` hear the same events."""
        modules = ModuleIndex({}) if model is None else ModuleIndex.of(model)
        self.label = next((named.model for named in modules.names.values()), None)
        self._session = TraceSession(modules, Listeners(Listener, self._note_failure))
        self._model = model  # held, so that no other module takes the `id` of one of its own
        self._listeners = list(listeners)
        self._recorder: FullRecorder | None = None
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

    def start(self) -> None:
        try:
            self._session.listeners.keep(self._listeners)
            current = self._session.__enter__().start_pass(PassKind.TRAINING)
            if self._model is None:
                self._recorder = ScriptRecorder(current)
            else:
                self._recorder = FullRecorder(current, many_passes=True)
                self._recorder.gradients.learn_names(place.module for place in places(self._model))
            self._session.listeners.keep([self._recorder, *self._listeners])
        except BaseException:
            self.close()
            raise

    def finish(self, *, has_failed: bool = False) -> Recording:
        """Raises what went wrong inside the shadow, if anything did."""
        try:
            self._session.close()
            if self._failure or not self._recorder:
                raise self._failure or PrecisionValueError("it has not been started")
            self._recording = self._recorder.finish(has_failed=has_failed)
            return self._recording
        finally:
            self.close()

    def close(self) -> None:
        self._session.close()
        self._session.listeners.keep([])
        self._session.modules.strangers.clear()
        self._model, self._recorder, self._listeners = None, None, []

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
