"""Run a model on the workers of a Dask cluster."""

import contextlib
import functools
import importlib
import threading
import uuid
from collections.abc import Callable, Generator, Iterable
from types import ModuleType
from typing import Any

from .api.model import Model
from .api.versions import Recipe, Versions
from .errors import DeviceError
from .tools.prediction import in_order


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
    name = f"zeropoint-{uuid.uuid4().hex}"
    # Derived here, since Dask is an extra. Dask sends a class that it cannot import by value.
    plugin = type("ResidentModel", (_Resident, _distributed().WorkerPlugin), {})
    client.register_plugin(plugin(recipe), name=name)
    try:
        window = 8 * max(2, sum(client.nthreads().values()))
        task = functools.partial(_apply, name, function)
        yield from in_order(lambda x: client.submit(task, _Sealed(x), pure=False), samples, window)
    finally:
        with contextlib.suppress(OSError):
            client.unregister_worker_plugin(name)


def connect(address: str, seconds: float = 10) -> Any:
    """A client of the scheduler at `address`."""
    try:
        return _distributed().Client(address, timeout=seconds, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DeviceError(f"cannot reach a Dask scheduler at {address}: {error}") from error


class _Resident:
    """The worker plugin that holds the model."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._model: Model | None = None

    def setup(self, worker: Any) -> None:
        self._loading = threading.Lock()

    def model(self) -> Model:
        """Loading waits for a task, since `setup` runs on the worker's event loop."""
        with self._loading:
            if self._model is None:
                versions = Versions(self._recipe)
                self._model = Model(versions, versions.warm_up())
        return self._model.clone()


class _Sealed:
    """Dask searches a task's lists, tuples and dicts for other tasks, but not this."""

    def __init__(self, content: Any) -> None:
        self.content = content


def _apply(name: str, function: Callable[[Model, Any], Any], sample: _Sealed) -> Any:
    return function(_distributed().get_worker().plugins[name].model(), sample.content)


def _distributed() -> ModuleType:
    try:
        return importlib.import_module("distributed")
    except ImportError as error:
        raise DeviceError('Dask is not installed: pip install "dask[distributed]"') from error
