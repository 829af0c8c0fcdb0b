"""Links, optimises, assembles and loads a kernel's IR."""

import functools
from collections.abc import Iterable
from typing import Any

from llvmlite import binding

from mlfast.kernels.cpu.target import CPU_FEATURES, CPU_NAME

ENTRY = "mlfast_kernel"

_engines: list[Any] = []  # each owns the code of one loaded kernel


def _target_machine() -> Any:
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(
        CPU_NAME, CPU_FEATURES.flatten(), opt=3, codemodel="jitdefault", jit=True
    )


@functools.cache
def _initialize() -> None:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()


def assemble(sources: Iterable[str]) -> bytes:
    """Return the object code of the function `ENTRY`, given its IR and that of all it calls."""
    _initialize()
    module, *others = map(binding.parse_assembly, sources)
    for other in others:
        module.link_in(other)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY:
            symbol.linkage = "internal"

    machine = _target_machine()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    options = binding.create_pipeline_tuning_options(speed_level=2)
    # Kernels are vectorised and unrolled by hand: these passes would only add compile time.
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def load(code: bytes) -> int:
    """Map object code into this process, and return the address of `ENTRY`."""
    _initialize()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _target_machine())
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return engine.get_function_address(ENTRY)
