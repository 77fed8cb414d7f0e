"""`Model`, the compiled program that users call, stream, inspect and save."""

from __future__ import annotations

import functools
import numbers
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cgraph.compiler.forks import delays_forks, forkable_lock
from cgraph.compiler.imports import LazyModule
from cgraph.compiler.ir.graph import Graph
from cgraph.compiler.ir.printing import signature, to_text
from cgraph.compiler.ir.sizes import Dims, all_fixed
from cgraph.compiler.ir.trees import as_padded, with_dims
from cgraph.compiler.ir.types import Array, TensorType
from cgraph.compiler.kernels import listing
from cgraph.compiler.kernels.program import Program
from cgraph.compiler.lengths.checks import as_graph
from cgraph.compiler.passes.pipeline import optimize
from cgraph.compiler.stages import Stages, compile_graph
from cgraph.grammar.diagnostics import Error, quoted, reported, suggest
from cgraph.grammar.text import Source
from cgraph.runtime.backends import Backends
from cgraph.runtime.caches.memory import Lru
from cgraph.runtime.constants import fold_weights
from cgraph.runtime.cpu import NumpyBackend
from cgraph.runtime.errors import InputError
from cgraph.runtime.inputs.arrays import is_captured
from cgraph.runtime.inputs.binding import arguments_in_order, bind_shapes, check_dims, dimension, on_host, shapes_of
from cgraph.runtime.inputs.lengths import LengthReader
from cgraph.runtime.options import Options, graph_for, settings_for
from cgraph.runtime.outputs import packing
from cgraph.runtime.records import Choice
from cgraph.runtime.settings import Settings
from cgraph.runtime.weights.atomic import protect
from cgraph.runtime.weights.loading import Weights, declaring, initial_weights, load_weights, no_weights
from cgraph.runtime.weights.saved import VERSION, Saved, check_version, write_saved

if TYPE_CHECKING:
    import networkx as nx

    from cgraph.compiler import network
    from cgraph.compiler.gradients import derivative
    from cgraph.runtime import deriving
    from cgraph.runtime import stream as streams
    from cgraph.runtime.pools import pool as pools
    from cgraph.runtime.reports import comparison, reference
    from cgraph.runtime.reports import explain as explanations
    from cgraph.runtime.reports import profile as profiles
    from cgraph.runtime.reports import values as fetching
    from cgraph.runtime.reports.pictures import diagram, formats
    from cgraph.runtime.training import module as modules
    from cgraph.runtime.training import pullback as pullbacks
else:  # a model that is only called needs none of these
    network = LazyModule("cgraph.compiler.network")
    deriving, streams = LazyModule("cgraph.runtime.deriving"), LazyModule("cgraph.runtime.stream")
    pools = LazyModule("cgraph.runtime.pools.pool")
    comparison = LazyModule("cgraph.runtime.reports.comparison")
    reference = LazyModule("cgraph.runtime.reports.reference")
    explanations = LazyModule("cgraph.runtime.reports.explain")
    profiles = LazyModule("cgraph.runtime.reports.profile")
    fetching = LazyModule("cgraph.runtime.reports.values")
    diagram = LazyModule("cgraph.runtime.reports.pictures.diagram")
    formats = LazyModule("cgraph.runtime.reports.pictures.formats")
    derivative = LazyModule("cgraph.compiler.gradients.derivative")
    modules = LazyModule("cgraph.runtime.training.module")
    pullbacks = LazyModule("cgraph.runtime.training.pullback")

_LOWERED_STAGES = ("kernels", "cudnn", "cuda")
_REMEMBERED_SHAPES, _REMEMBERED_FETCHES = 1024, 4
_REMEMBERED_CHOICES = 8


class Model:
    """A compiled program with its weights. Call it with its inputs, by position or by name.

    `compile`, `compile_source`, `from_torch` and `load` make one.
    """

    def __init__(
        self, source: Source, graph: Graph, weights: Weights, options: Options, settings: Settings | None
    ) -> None:
        """Runs the compiler's passes on a checked graph. Without `settings`, it takes a device only on first need."""
        self._source, self._weights = source, weights
        self._outputs = packing(tuple(graph.outputs))
        self._options: Options = {**options, "weights": None, "graph": graph.name}
        with reported(source):
            self._stages = stages = compile_graph(graph, functools.partial(fold_weights, weights=weights.arrays))
        self._parsed, self._optimized, self._checks = stages.parsed, stages.optimized, stages.checks
        self._bind = functools.lru_cache(_REMEMBERED_SHAPES)(functools.partial(bind_shapes, stages.padded, source))
        self._lengths = LengthReader(stages.padded, stages.checks, weights.arrays, source)
        self._streamers: Lru[streams.Streamer] = Lru(len(graph.symbols()))
        self._chosen: Lru[Model] = Lru(_REMEMBERED_CHOICES)  # this model, with the choices that streams have made
        self._fetchers: Lru[Model] = Lru(_REMEMBERED_FETCHES)
        self._differentiators: Lru[pullbacks.Differentiator] = Lru(2)  # in training, and not
        self._lock = forkable_lock()
        if settings:
            self._take_device(settings)

    def _take_device(self, settings: Settings) -> None:
        """Makes the back end, lowering the graph first if it is to run on a GPU."""
        backends = Backends(self._source, self._weights.arrays, settings)
        # A path that cannot be forced fails here on the CPU too, as it would on a GPU.
        if settings.gpu is not None or settings.rnn != "auto":
            self._program = backends.lowered(self._optimized)
        backend = backends.running(self._optimized, self.__dict__.get("_program"))
        self._settings, self._backends, self._backend = settings, backends, backend

    if not TYPE_CHECKING:  # it would hide misspelt attributes

        def __getattr__(self, name: str) -> Any:
            """Takes a device for an unpickled model, the first time that one is needed."""
            if name not in ("_settings", "_backends", "_backend"):
                raise AttributeError(f"a Model has no attribute {name!r}", name=name, obj=self)
            with self._lock:
                if name not in self.__dict__:
                    self._take_device(settings_for(self._options))
            return self.__dict__[name]

    def __getstate__(self) -> dict[str, Any]:
        """What a pickle holds. It leaves out the GPU's number, which means nothing in another process."""
        options = {**self._options, "device": str(self._options.get("device", "auto")).partition(":")[0]}
        text, name = self._source.text, self._source.name
        weights = None if self._weights.stand_ins else self._weights.arrays
        state = {"version": VERSION, "source": text, "name": name, "weights": weights, "options": options}
        return state | {"files": [*map(str, self._weights.files)]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Compiles a pickled model again, but leaves the GPU alone, since a scheduler may only be passing it on."""
        check_version(str(state["version"]), "the pickled model")
        source, options = Source(state["source"], state["name"]), state["options"]
        graph = graph_for(source, options)
        weights = initial_weights(graph, None) if state["weights"] is None else load_weights(graph, state["weights"])
        weights = replace(weights, files=tuple(map(Path, state.get("files", ()))))
        Model.__init__(self, source, graph, weights, options, None)

    def __copy__(self) -> Model:
        """The model itself: nothing in it can be changed, and a copy should stay on its device."""
        return self

    def __deepcopy__(self, memo: object) -> Model:
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program, its precision and its weights to one `.safetensors` file, for `cgraph.load`."""
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"`save` takes a path, found {type(path).__name__}")
        protect(Path(path), self._weights.files)
        write_saved(Path(path), Saved(self.source, self._parsed.name, self._options.get("precision"), self.weights))

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run the model. Gives one array, or a named tuple of several, of the same library as the inputs."""
        self._expect_weights()
        results = None if named or self._lengths.has_work else self._backend.run_directly(inputs, self._bind)
        if results is None:
            results = self._backend.run(*self._arguments(inputs, named))
        return self._outputs(*results)

    def stream(self, dim: str | None = None, /, **inputs: Any) -> streams.Stream:
        """Run a chunk at a time along a symbolic dimension. The inputs that lack it are given here, by name."""
        self._expect_weights()
        dim = inputs.pop("dim", None) if dim is None else dim  # by name too, yet an input may be called `dim`
        dim = dimension(self._parsed, "stream", dim, " to stream along")
        if deciding := streams.deciding_inputs(self._parsed, dim, inputs):
            key = tuple((name, array.shape, array.tobytes()) for name, array in deciding.items())
            rest = {name: array for name, array in inputs.items() if name not in deciding}
            return self._chosen.get(key, lambda: self.specialize(**deciding)).stream(dim, **rest)
        parts = self._optimized, dim, self._lengths, self._backends, self._outputs
        return streams.Stream(self._streamers.get(dim, lambda: streams.Streamer(*parts)), inputs)

    def pool(
        self, dim: str | None = None, *, capacity: int, batch: str | None = None, state: Mapping[str, str] | None = None
    ) -> pools.Pool:
        """Serve up to `capacity` live streams along `dim`, which share each launch.

        A model that takes a step a call gives a `state` instead, which maps each such input to its output. `batch`
        names the dimension of the rows, if there are several others.
        """
        self._expect_weights()
        return pools.Pool(self._parsed, self._backends, dim, capacity, batch, state)

    def vjp(
        self, /, *inputs: Any, training: bool = False, seed: int | None = None, **named: Any
    ) -> tuple[Any, pullbacks.Pullback]:
        """Run the model, and give its result with a function from the outputs' cotangents to the gradients.

        `training` turns on dropout and batch statistics. A `seed` makes the dropout's masks repeatable.
        """
        self._expect_weights()
        training = bool(training)
        parts = self._parsed, self._backends, training
        differentiator = self._differentiators.get(training, lambda: pullbacks.Differentiator(*parts))
        results, pullback = differentiator(*self._arguments(inputs, named), seed)
        return self._outputs(*results), pullback

    def to_torch(self) -> Any:
        """An `nn.Module` that runs the model's kernels, and whose parameters and buffers are copies of its weights."""
        self._expect_weights()
        return modules.Module(self)

    def _elsewhere(self, precision: str | None, device: str) -> Model:
        """This model on another device, and at another precision if one is given."""
        options: Any = {**self._options, "device": device} | ({"precision": precision} if precision else {})
        if options.get("precision") == self._options.get("precision") and device == self.device:
            return self
        graph = graph_for(self._source, options)
        return Model(self._source, graph, initial_weights(graph, None), options, settings_for(options))

    def specialize(self, /, **fixed: Any) -> Model:
        """A model with some inputs or dimensions fixed, as in `sr=16000`, and with what follows from them folded."""
        return self._derived(deriving.specialized, fixed)

    def with_lengths(self, dim: str, batch: str | None = None) -> Model:
        """A model whose rows each have a length of their own along `dim`, given as a last input, `lengths`.

        After the outputs comes `<name>_lengths` for each that still has the dimension. `batch` names the dimension of
        the rows, if there are several others.
        """
        return self._derived(deriving.with_lengths, dim, batch)

    def batched(self, dim: str = "B") -> Model:
        """A model with a leading axis on every input and output, whose row `i` is this model on row `i`."""
        return self._derived(deriving.batched, dim)

    @delays_forks
    def _derived(self, derive: Callable[..., deriving.Derived], *arguments: Any) -> Model:
        """Derives a program from this one, and compiles it with the same options and weights."""
        with reported(self._source):
            derived = derive(self._parsed, self._source, *arguments)
        source, graph, weights = derived.checked(self._source, self._weights, self._options)
        return Model(source, graph, weights, self._options, self.__dict__.get("_settings"))

    def __repr__(self) -> str:
        return f"<cgraph.Model {signature(self._parsed)} on {self.device}>"

    @property
    def inputs(self) -> Mapping[str, TensorType]:
        """The type of each input, by name and in order."""
        return {name: value.type for name, value in self._parsed.inputs.items()}

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        """The type of each output, by name and in order."""
        return {name: value.type for name, value in self._optimized.outputs.items()}

    @property
    def values(self) -> Mapping[str, TensorType]:
        """What `fetch` can give: each tensor that the program names, and the result of each layer and named block."""
        return {name: as_padded(value.type) for name, value in fetching.named_values(self._parsed).items()}

    @property
    def stages(self) -> tuple[str, ...]:
        """What `dump` can show, in order. The IR after a pass has that pass's name."""
        return (*Stages.names(), *_LOWERED_STAGES, "gradient")

    @property
    def weights(self) -> Mapping[str, Array]:
        """The weights by name, as read-only NumPy arrays. To change one, compile again with new `weights`."""
        self._expect_weights()
        return dict(self._weights.arrays)

    @property
    def source(self) -> str:
        """The text of the program."""
        return self._source.text

    @property
    def device(self) -> str:
        """Where the model runs: "cpu", or like "cuda:0"."""
        return "cpu" if self._settings.gpu is None else f"cuda:{self._settings.gpu}"

    @functools.cached_property
    def ir(self) -> nx.MultiDiGraph[str]:
        """A copy of the optimised IR, to analyse with networkx.

        Nodes have `op`, `arguments`, `results`, `type`, `types`, `layer`, `layers` and `line`. Edges have `operand` and
        `result`.
        """
        return network.to_networkx(self._parsed, self._optimized)

    def dump(self, stage: str | None = None, /, **dims: Any) -> str:
        """One stage of compilation as text, with any `dims` filled in. It needs no GPU."""
        stage = self._option("stage", stage, dims, "optimized")
        if not isinstance(stage, str) or stage not in self.stages:
            help = suggest(str(stage), self.stages) or f"the stages are {quoted(self.stages)}"
            raise InputError(f"there is no stage {stage!r}; {help}")
        dims = check_dims(self._optimized, self._source, dims)
        if stage == "gradient":
            with reported(self._source):
                return to_text(declaring(derivative.gradient_program(self._parsed), self._parsed), dims)
        if stage not in _LOWERED_STAGES:
            return to_text(declaring(self._stages.at(stage), self._parsed), dims)
        program = self._program.with_dims(dims)
        if stage == "cuda":
            return listing.cuda_source(program, self._backends.target)
        return listing.kernels_text(program) if stage == "kernels" else listing.cudnn_json(program)

    def explain(self, /, **dims: int) -> str:
        """What each kernel does and how. On a GPU, given every dimension, it plans the shape and names the engines."""
        dims = check_dims(self._optimized, self._source, dims)
        missing = [name for name in self._parsed.symbols() if name not in dims]
        title, program = self._title(dims), self._program.with_dims(dims)
        if isinstance(self._backend, NumpyBackend):
            return explanations.explanation(f"{title}, run by NumPy. On a GPU it would first try:", program)
        if missing:
            return explanations.explanation(f"{title}. Give {quoted(missing)} to see the engines.", program)
        return explanations.explanation(title, program, self._backend.choices(dims))

    def profile(self, /, *inputs: Any, **named: Any) -> profiles.Profile:
        """Run on these inputs, and give each kernel's source lines, time, share, and distance from the card's limit."""
        arrays, dims = self._arguments(inputs, named)
        return profiles.Profile.of(self._title(dims), self._backend.profile(arrays, dims), dims)

    def fetch(self, names: str | Iterable[str], /, *inputs: Any, **named: Any) -> Any:
        """Run on these inputs, and give one of the `values`, or a dict of several."""
        wanted = fetching.values_called(self._parsed, [names] if isinstance(names, str) else names)

        def fetcher() -> Model:
            graph = fetching.giving(self._parsed, wanted)
            return Model(self._source, graph, self._weights, self._options, self._settings)

        results = self._fetchers.get(tuple(wanted), fetcher)(*inputs, **named)
        if isinstance(names, str):
            return results
        return dict(zip(wanted, results if len(wanted) > 1 else [results]))

    def compare(self, /, *inputs: Any, **named: Any) -> comparison.Comparison:
        """Run on these inputs, set each kernel's results against float64, and name the first that strays."""
        self._expect_weights()
        arrays, dims = self._arguments(inputs, named)
        arrays = [on_host(name, array, type.dtype) for (name, type), array in zip(self.inputs.items(), arrays)]
        graphs = self._optimized, self._stages.padded
        references = (reference.Reference(graph, self.weights, arrays, dims) for graph in graphs)
        return comparison.Comparison.of(
            self._title(dims), self._source, *self._backend.trace(arrays, dims), *references
        )

    def draw(self, format: str | None = None, profile: profiles.Profile | None = None, /, **dims: Any) -> str:
        """The optimised graph as "svg", "dot" or "html" text, coloured by a `profile` if one is given."""
        format, profile = self._option("format", format, dims, "svg"), self._option("profile", profile, dims)
        if not isinstance(profile, profiles.Profile | None):
            raise InputError(f"`profile` must be what `model.profile` gives, found {type(profile).__name__}")
        if profile and not dims.items() <= profile.dims.items():
            raise InputError(f"the profile was taken at other sizes: {dict(profile.dims)}")
        dims = check_dims(self._optimized, self._source, profile.dims if profile else dims)
        program = self._program.with_dims(dims)
        choices = self._choices(dims) if profile else None
        title = self._title(dims, bool(profile))
        drawn = diagram.Diagram.of(title, self._parsed, self._optimized, program, dims, profile)
        return formats.picture(format, drawn, self._source, self._backends.target, choices)

    def _repr_svg_(self) -> str | None:
        """The picture that a notebook shows for the model."""
        try:
            return self.draw()
        except Error as error:
            warnings.warn(str(error), stacklevel=2)
            return None

    def tune(self, /, **dims: int) -> str:
        """Time the candidates for a shape, and remember the fastest for it and for shapes near it. Gives a report."""
        dims = self._every_dim(dims, "tuning")
        self._backends.expect_gpu()
        assert not isinstance(self._backend, NumpyBackend)
        return self._backend.tune(dims)

    def _expect_weights(self) -> None:
        """Refuses to go on if the weights are only stand-ins."""
        if self._weights.stand_ins:
            raise no_weights(self._parsed, self._weights)

    def _arguments(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> tuple[list[Any], Dims]:
        """Checks a call's arguments. Gives the arrays in the order of the inputs, and the dimensions that they fix."""
        arrays = arguments_in_order(self._parsed.name, self._parsed.inputs, inputs, named)
        dims = self._bind(shapes_of(arrays))
        if not self._lengths.has_work:
            return arrays, dims
        if self._checks.readings and not self._parsed.measured and any(map(is_captured, arrays)):
            self._checks_on_card.run(arrays, dims)
            return arrays, dims
        return arrays, self._lengths.read(arrays, dims)

    def _every_dim(self, dims: Dims, purpose: str) -> dict[str, int]:
        """Checks dimensions that are given by name, of which none may be missing."""
        checked = check_dims(self._optimized, self._source, dims)
        if missing := [name for name in self._parsed.symbols() if name not in checked]:
            raise InputError(f"{purpose} needs a value for {quoted(missing)}")
        return checked

    def _option(self, name: str, by_position: Any, dims: dict[str, Any], default: str | None = None) -> Any:
        """An option that comes by position, or is taken out of `dims` by name unless that is a dimension's too."""
        is_dimension = name in self._parsed.symbols() and isinstance(dims.get(name), numbers.Integral)
        given = dims.pop(name, None) if by_position is None and not is_dimension else by_position
        return default if given is None else given

    def _choices(self, dims: Dims) -> Sequence[Choice] | None:
        return None if isinstance(self._backend, NumpyBackend) else self._backend.choices(dims)

    def _title(self, dims: Dims, with_device: bool = True) -> str:
        """A report's title, such as `net(N=2) on cpu`."""
        call = f"{self._parsed.name}({', '.join(f'{name}={value}' for name, value in dims.items())})"
        return f"{call} on {self.device}" if with_device else call.removesuffix("()")

    @functools.cached_property
    def _program(self) -> Program:
        return self._backends.lowered(self._optimized)

    @functools.cached_property
    def _checks_on_card(self) -> Any:
        """A back end that checks lengths on the GPU, for a call that is captured in the caller's CUDA graph.

        The host cannot check those, since they are not known until the graph is replayed.
        """
        return self._backends.running(optimize(as_graph(self._stages.padded, self._checks)))


def files_read(model: Model) -> tuple[Path, ...]:
    """The files of a model's program and checkpoint, but not the saved file that it may have been loaded from."""
    return model._weights.files


def made_up_inputs(model: Model, dims: Dims) -> dict[str, Array]:
    """Inputs for profiling. Floats are drawn at random, since zeros let a card run cooler and so faster."""
    dims = model._every_dim(dims, "profiling without input files")
    generator = np.random.default_rng(0)
    inputs = {}
    for name, type in model.inputs.items():
        shape = all_fixed(with_dims(type.shape, dims))
        try:
            array = generator.standard_normal(shape, np.float32) if type.dtype.is_float else np.ones(shape, bool)
            inputs[name] = array.astype(type.dtype.numpy)
        except (MemoryError, ValueError) as error:
            raise InputError(f"cannot make up the input `{name}` of the shape {list(shape)}: {error}") from None
    return inputs
