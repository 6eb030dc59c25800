"""Fills in the parts of `torch.cuda` that a CPU build lacks. Tests use torch's own API, and never this module."""

import ctypes
from contextlib import nullcontext
from types import SimpleNamespace

import torch

PROPERTIES = SimpleNamespace(name="Simulated", major=9, minor=0, total_memory=1 << 34, multi_processor_count=1)
native = None  # the functions at the end of library.cpp


def install(library):
    global native
    native = library
    install_cards()
    install_streams()
    install_storage()
    install_data_parallel()


def nothing(*args, **kwargs):
    pass


def install_cards():
    cards = native.card_count()

    def exchange_card(card):
        before = native.get_card()
        if card >= cards:
            raise RuntimeError("CUDA error: invalid device ordinal")
        if card >= 0:
            native.set_card(card)
        return before

    torch.cuda._initialized = True
    torch.cuda.is_available = lambda: True
    torch.cuda.device_count = torch.cuda.random.device_count = lambda: cards
    torch.cuda._get_device_properties = lambda card: PROPERTIES
    torch.cuda._exchange_device = torch._C._cuda_setDevice = exchange_card
    torch.cuda._maybe_exchange_device = lambda card: exchange_card(card)  # dynamo has a handler for each
    torch._C._cuda_getDevice = lambda: native.get_card()  # dynamo hashes it, which ctypes refuses
    torch._C._cuda_emptyCache = torch._C._host_emptyCache = torch._C._cuda_clearCublasWorkspaces = nothing
    torch.cuda.default_generators = tuple(torch.Generator() for _ in range(cards))
    for card, generator in enumerate(torch.cuda.default_generators):
        native.set_generator(card, ctypes.c_void_p(generator._cdata))


def refuse_during_capture(action):
    if native.is_capturing():
        native.spoil_capture()
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing: {action}")


def wait_for_card(*_):
    torch.zeros((), device="cuda").item()  # the library decides whether a wait is allowed


class Event:
    """It has always happened already, unless it was recorded into a graph."""

    def __init__(self, *args, **kwargs):
        self._is_captured = False

    def record(self, stream=None):
        self._is_captured = bool(native.is_capturing())

    def query(self):
        refuse_during_capture("a query of an event")
        if self._is_captured:
            raise RuntimeError("CUDA error: operation not permitted on an event last recorded in a capturing stream")
        return True

    def synchronize(self):
        self.query()

    wait = nothing


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", torch.cuda._get_device_index(device, optional=True))

    def __eq__(self, other):
        return isinstance(other, Stream) and other.device == self.device  # each card has one

    def __hash__(self):
        return hash(self.device)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        refuse_during_capture("a query of a stream")
        return True

    synchronize = wait_for_card
    wait_event = wait_stream = nothing


class CUDAGraph:
    def capture_begin(self, *args, **kwargs):
        self._number = native.begin_capture()

    def capture_end(self):
        if not native.end_capture():
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")

    def replay(self):
        native.replay(self._number)


def install_streams():
    torch.cuda.Event, torch.cuda.CUDAGraph = Event, CUDAGraph
    torch.cuda.Stream = torch.cuda.current_stream = torch.cuda.default_stream = Stream
    torch.cuda.stream = nullcontext
    torch.Tensor.record_stream = nothing  # it accepts only torch's own streams
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = lambda: bool(native.is_capturing())
    torch._C._cuda_synchronize = wait_for_card
    torch._C._cuda_set_sync_debug_mode = lambda mode: native.forbid_waiting(mode == 2)  # 2 is "error"


def install_storage():
    """A CPU build refuses these on a CUDA storage. `copy.deepcopy` clones one, FSDP resizes, `torch.load` restores."""
    clone_on_cpu, resize_on_cpu = torch.UntypedStorage.clone, torch.UntypedStorage.resize_

    def copy_to(storage, device):
        as_tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return as_tensor.to(device, copy=True).untyped_storage()

    def clone(storage):
        return copy_to(storage, storage.device) if storage.is_cuda else clone_on_cpu(storage)

    def restore(storage, location):
        return copy_to(storage, location) if location.startswith("cuda") else None

    def resize(storage, size):
        if not storage.is_cuda:
            return resize_on_cpu(storage, size)
        with torch.cuda.device(storage.device):
            native.resize_storage(ctypes.c_void_p(storage._cdata), ctypes.c_size_t(size))
        return storage

    torch.UntypedStorage.clone, torch.UntypedStorage.resize_ = clone, resize
    torch.serialization.register_package(0, tagger=nothing, deserializer=restore)


def install_data_parallel():
    """The copies between cards that `nn.DataParallel` asks of C++."""

    def to_card(tensor, card):
        return tensor.cpu() if card == -1 else tensor.cuda(card)

    def broadcast(tensors, cards, buffer_size):
        return [[to_card(tensor, card).detach() for tensor in tensors] for card in cards]

    def scatter(tensor, cards, sizes, dim, streams):
        parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(cards), dim)
        return list(map(to_card, parts, cards))

    def gather(tensors, dim, card):
        return torch.cat([to_card(tensor, card) for tensor in tensors], dim)

    torch._C._broadcast_coalesced, torch._C._scatter, torch._C._gather = broadcast, scatter, gather
