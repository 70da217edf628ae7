"""Loading the kernel."""

import ctypes
import functools
import importlib.util

import jax

_CALLS = ("gather", "scatter", "get", "add", "set", "merge")


@functools.cache
def load() -> ctypes.CDLL:
    spec = importlib.util.find_spec("jaxdist.kernel._native")
    if spec is None or spec.origin is None:
        raise OSError("jaxdist was installed without its kernel")
    kernel = ctypes.CDLL(spec.origin)
    kernel.jaxdist_open.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_bool]
    jax.devices("cpu")  # or a kernel that is too new would keep the backend from starting
    for name in (f"jaxdist_{call}" for call in _CALLS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(kernel, name)), platform="cpu")
    return kernel


def obstacle() -> str | None:
    """Loads the kernel, or says why it cannot."""
    try:
        load()
    except (OSError, AttributeError, jax.errors.JaxRuntimeError) as error:
        return f"the kernel cannot be loaded ({error}). Reinstall jaxdist with a C++17 compiler"
    return None
