"""The decoder's numba decorators. Its code allocates nothing, so reference counting is off."""

from functools import partial

from numba import njit

from chipmill import compiling

_INTERNAL = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "error_model": "numpy"}

kernel = partial(compiling.kernel, _nrt=False, no_cfunc_wrapper=True)  # called from Python
helper = njit(_nrt=False, **_INTERNAL)  # called from compiled code
# Vectors stay in registers only if all the code that uses them is inlined into one function.
inline = njit(_nrt=False, forceinline=True, **_INTERNAL)
