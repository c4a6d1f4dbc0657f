"""Work that Numba can skip without changing what a kernel computes.

These reach into its internals. If they fail, the kernel is compiled again without them.
"""

import contextlib
import functools
import gc
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.np import linalg


@contextlib.contextmanager
def shortcuts(context: Any) -> Iterator[None]:
    """In force for one kernel. The process's other uses of Numba wait, and see none of them."""
    with global_compiler_lock, contextlib.ExitStack() as undo:

        def replace(owner: Any, name: str, value: Any) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        if gc.isenabled():  # compiling makes very many small objects, and keeps most
            gc.disable()
            undo.callback(gc.enable)
        # To learn whether SciPy is there, Numba would import most of it.
        replace(linalg, "ensure_blas", lambda: importlib.import_module("scipy"))
        context.refresh()  # compiles Numba's runtime, which must be whole
        replace(context.codegen(), "_library_class", _Library)
        typing = context.typing_context
        replace(typing, "resolve_function_type", _remembering(typing.resolve_function_type))
        yield


def _remembering(resolve: Callable[..., Any]) -> Callable[..., Any]:
    """Type inference asks for each call's signature again in every round."""
    known = functools.cache(lambda function, args, named: resolve(function, args, dict(named)))

    def remembered(function: Any, args: Any, named: Any) -> Any:
        if isinstance(function, str):  # such as "static_getitem", whose arguments are values
            return resolve(function, args, named)
        return known(function, tuple(args), tuple(dict(named).items()))

    return remembered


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
