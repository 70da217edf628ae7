"""Builds the lock-free kernel. Without a compiler the package installs, and uses replicas."""

import importlib.util
import os

from setuptools import Extension, setup

jaxlib = importlib.util.find_spec("jaxlib")
kernel = Extension(
    "jaxdist.host._kernel",
    ["jaxdist/host/kernel.cc"],
    extra_compile_args=[
        *("-std=c++17", "-O3", "-g0", "-fvisibility=hidden"),
        *(("-isystem", os.path.join(os.path.dirname(jaxlib.origin), "include")) if jaxlib else ()),
    ],
    optional=True,
    py_limited_api=True,  # it is loaded by ctypes, and uses nothing of Python's
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
