"""Run a model on the workers of a Dask cluster."""

import contextlib
import functools
import importlib
import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from .api.model import Model
from .api.versions import Recipe, Versions
from .errors import DeviceError
from .tools.prediction import in_order

#: A task costs Dask some milliseconds, many runs' worth, so samples travel in parcels of about
#: this much work. The size stays below that at which Dask warns of a large graph.
_PARCEL_SECONDS, _PARCEL_BYTES = 0.1, 4 << 20


def map_model(
    client: Any,
    model: Model,
    samples: Iterable[Any],
    function: Callable[[Model, Any], Any] = Model.run,
) -> Generator[Any, None, None]:
    """`function(model, sample)` for each sample, in order, computed by a Dask client's workers.

    Each worker loads the model once, also one that joins later, and Dask repeats the work of a
    worker that dies. Samples are drawn as results are taken, so they need not fit in memory.
    Every sample meets a fresh state. Unless the model has a thread count, it gets one thread,
    since Dask runs a task on each core.
    """
    recipe = model.versions.recipe
    recipe = recipe.changed(threads=recipe.options.threads or 1)
    count = 1

    def parcels() -> Iterator[list[bytes]]:
        # Pickled here, since Dask would search a sample's lists and dicts for other tasks.
        parcel, size = [], 0
        for pickled in map(_distributed().protocol.pickle.dumps, samples):
            parcel.append(pickled)
            size += len(pickled)
            if len(parcel) >= count or size >= _PARCEL_BYTES:
                yield parcel
                parcel, size = [], 0
        if parcel:
            yield parcel

    @functools.lru_cache(1)
    def capacity(second: int) -> int:
        """Asked anew each second, since workers come and go."""
        return max(2, sum(client.nthreads().values()))

    with _resident(client, recipe, function) as name:
        submit = functools.partial(client.submit, _work, name, pure=False)
        for done in in_order(submit, parcels(), lambda: 3 * capacity(int(time.monotonic()))):
            yield from done.results
            if done.error is not None:
                raise done.error
            count = min(4 * count, round(_PARCEL_SECONDS * len(done.results) / done.seconds) or 1)


def connect(address: str, seconds: float = 10) -> Any:
    """A client of the scheduler at `address`."""
    try:
        _distributed().comm.resolve_address(address)  # A client is slow to give up on a bad one.
        return _distributed().Client(address, timeout=seconds, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DeviceError(f"cannot reach a Dask scheduler at {address}: {error}") from error


@contextlib.contextmanager
def _resident(client: Any, recipe: Recipe, function: Callable[[Model, Any], Any]) -> Iterator[str]:
    """Keep the model on every worker, present or future, as a plugin of the name that results."""
    distributed, name = _distributed(), f"zeropoint-{uuid.uuid4().hex}"
    # Derived here, since Dask is an extra. Dask sends a class that it cannot import by value.
    plugin = type("ResidentModel", (_Resident, distributed.WorkerPlugin), {})
    try:
        client.register_plugin(plugin(recipe, function), name=name)
    except ImportError as error:
        raise DeviceError(f"a Dask worker lacks a package: {error}") from error
    try:
        yield name
    except (
        CancelledError,
        distributed.client.ClosedClientError,
        distributed.KilledWorker,
        distributed.comm.CommClosedError,
    ) as error:
        raise DeviceError(f"the Dask cluster failed: {error}") from error
    finally:
        if client.status == "running":
            with contextlib.suppress(OSError):
                client.unregister_worker_plugin(name)


class _Resident:
    """The worker plugin that holds the model."""

    def __init__(self, recipe: Recipe, function: Callable[[Model, Any], Any]) -> None:
        self._recipe, self.function = recipe, function
        self._model: Model | None = None

    def setup(self, worker: Any) -> None:
        self._loading = threading.Lock()

    def model(self) -> Model:
        """Loading waits for a task, since `setup` runs on the worker's event loop."""
        with self._loading:
            if self._model is None:
                versions = Versions(self._recipe)
                self._model = Model(versions, versions.warm_up())
        return self._model


@dataclass
class _Done:
    """A parcel's results, up to the sample that raised an error if one did."""

    results: list[Any]
    seconds: float
    error: Exception | None


def _work(name: str, parcel: list[bytes]) -> _Done:
    distributed = _distributed()
    plugin = distributed.get_worker().plugins[name]
    model, results, error, start = plugin.model(), [], None, time.perf_counter()
    try:
        for sample in map(distributed.protocol.pickle.loads, parcel):
            results.append(plugin.function(model.clone(), sample))
    except Exception as raised:  # The client raises it, after the results that came before.
        error = raised
    return _Done(results, time.perf_counter() - start, error)


def _distributed() -> ModuleType:
    try:
        return importlib.import_module("distributed")
    except ImportError as error:
        raise DeviceError('Dask is not installed: pip install "dask[distributed]"') from error
