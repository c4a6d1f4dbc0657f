"""Work that Numba can skip without changing what a kernel computes.

These reach into its internals. If they fail, the kernel is compiled again without them.
"""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock


@contextlib.contextmanager
def shortcuts(context: Any) -> Iterator[None]:
    """Compile into `_Library`, and without collecting garbage among Numba's many small objects."""
    with global_compiler_lock, contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        context.refresh()  # compiles Numba's runtime, which must be whole
        context.codegen()._library_class = _Library
        undo.callback(delattr, context.codegen(), "_library_class")
        yield


class _Library(JITCodeLibrary):
    """Numba optimises and assembles each function that a kernel calls, and then again as part of
    the kernel. This does it once.
    """

    _is_kernel = False

    def add_ir_module(self, module: Any) -> None:
        self._is_kernel |= module.name == "wrapper"
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration and module.name != "wrapper":
                passes, builder = self._codegen._function_pass_manager()
                passes.run(function, builder)

    def _optimize_final_module(self) -> None:
        if self._is_kernel:
            super()._optimize_final_module()

    def _finalize_specific(self) -> None:
        if not self._is_kernel:
            self._finalized = True
            self._get_module_for_linking()  # makes the copy that callers get
            for function in self.get_defined_functions():
                function.linkage = "available_externally"
        super()._finalize_specific()
