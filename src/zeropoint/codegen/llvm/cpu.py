"""From a routine or kernel in the kernel language to an object file for a CPU."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from llvmlite import binding, ir

from zeropoint.lang import CpuBuilder, CpuKernel, Pointer, Span, Value, bind, i64, u8
from zeropoint.target import Target

from .arm import NeonBuilder, Sve2Builder
from .emission import Emission
from .generic import WORD, GenericBuilder
from .linking import call_with_stack
from .x86 import AmxBuilder, Avx2Builder, Avx512Builder, Sse2Builder

#: Emits a function's body, given the builder and the function's arguments, all machine words.
Routine = Callable[..., None]

#: One thread of Python cannot keep more cores busy than this.
_MOST_EMISSIONS = 8
_BASELINE_CPU = {"x86_64": "x86-64", "aarch64": "generic"}
#: Each builder with the feature that calls for it, the most capable first.
_BUILDERS: dict[str, type[GenericBuilder]] = {
    "amx-int8": AmxBuilder,
    "avx512bw": Avx512Builder,
    "avx2": Avx2Builder,
    "sve2": Sve2Builder,
    "neon": NeonBuilder,
}


def builder_class(target: Target) -> type[GenericBuilder]:
    baseline = Sse2Builder if target.arch == "x86_64" else GenericBuilder
    return next((b for feature, b in _BUILDERS.items() if feature in target.features), baseline)


def _new_machine(target: Target, triple: str) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=_BASELINE_CPU[target.arch],
        features=",".join(f"+{feature}" for feature in sorted(target.features)),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


#: For calls through llvmlite, whose lock lets one thread in at a time.
_shared_machine = functools.cache(_new_machine)


class Module:
    """Functions for one target, on their way to one object file."""

    def __init__(self, target: Target, triple: str | None = None) -> None:
        self.target = target
        self.ir = ir.Module()
        self.ir.triple = triple or binding.get_process_triple()
        self._machine = _shared_machine(target, self.ir.triple)
        self.ir.data_layout = str(self._machine.target_data)

    def add(self, name: str, routine: Routine, arity: int) -> Any:
        if not ("windows" in self.ir.triple and self.ir.triple.endswith("-elf")):
            return self._define(name, routine, arity)
        # Code for this process can call no library, not even the one that probes the stack.
        body = self._define(f"{name}_body", routine, arity)
        body.linkage = "internal"
        set.add(body.attributes, '"no-stack-arg-probe"')
        return self._define(name, functools.partial(call_with_stack, body.name), arity)

    def _define(self, name: str, routine: Routine, arity: int) -> Any:
        function = ir.Function(self.ir, ir.FunctionType(WORD, [WORD] * arity), name)
        k = builder_class(self.target)(function, self.target)
        function.attributes.add("nounwind")
        # llvmlite accepts only the attributes that it knows, and no string ones.
        set.update(function.attributes, (f'"{a}"="{b}"' for a, b in k.attributes().items()))
        routine(k, *(Value(k, argument, i64) for argument in function.args))
        k.finish(0)
        k.ir.unreachable()
        return function

    def _optimised(self) -> Any:
        """Kernels arrive tiled and vectorised, so LLVM need only build registers and loops."""
        module = binding.parse_assembly(str(self.ir), binding.create_context())
        # The context frees the module. Were both garbage in one cycle, it might go first.
        module._owned = True
        module.verify()
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_loop_rotate_pass()
        passes.add_simplify_cfg_pass()
        options = binding.create_pipeline_tuning_options()
        passes.run(module, binding.create_pass_builder(self._machine, options))
        return module

    def object_code(self) -> bytes:
        return bytes(self._machine.emit_object(self._optimised()))

    def assembly(self) -> str:
        return str(self._machine.emit_assembly(self._optimised()))


def object_files(modules: Iterable[Module], cores: int) -> Iterator[bytes]:
    """The `object_code` of modules for one target, made while the next ones are being drawn."""
    if cores == 1:
        yield from (module.object_code() for module in modules)
        return
    pending: deque[Emission] = deque()
    for module in modules:
        parsed = module._optimised()
        if len(pending) > min(cores, _MOST_EMISSIONS):
            yield pending[0].result()
            machine = pending.popleft().machine
        else:
            machine = _new_machine(module.target, module.ir.triple)
        pending.append(Emission(machine, parsed))
    while pending:
        yield pending.popleft().result()


KERNEL_ARITY = 6


def kernel_routine(kernel: CpuKernel) -> Routine:
    """The kernel as `f(bases, words, row start, row stop, column start, column stop)`.

    `words` holds the arguments in the order of `flatten`: one word for a scalar, and for a
    pointer an index into `bases` and a byte offset. So arguments contain no address, and one
    copy serves every thread and every call.
    """

    def routine(k: CpuBuilder, bases: Value, words: Value, *bounds: Value) -> None:
        table, cursor = (replace(k.pointer(at, i64), constant=True) for at in (bases, words))
        position = 0

        def fetch(argument: Value | Pointer) -> Value | Pointer:
            nonlocal position
            word = cursor + position
            if isinstance(argument, Value):
                position += 1
                return word.view(argument.dtype).load()
            position += 2
            start = k.pointer(table.load(word.load()), u8) + word.load(1)
            return replace(argument, builder=k, handle=start.handle)

        bind(kernel, fetch).emit(k, Span(*bounds[:2]), Span(*bounds[2:]))

    return routine
