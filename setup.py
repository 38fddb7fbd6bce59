"""Builds libfastopt and its extensions. With no C compiler the install goes on, for Numba alone."""

import os
import re
import shlex
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cffi
import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

HEADER = Path("csrc/fastopt.h")
SOURCES = sorted(str(x) for x in Path("csrc").rglob("*.c") if x.parent.name != "python")
FLAGS = [*Path("csrc/flags.txt").read_text().split(), "-g0", "-pthread"]
IS_ABI3 = not sysconfig.get_config_var("Py_GIL_DISABLED")  # free threading has no stable ABI
# From 3.12 the limited API counts references through calls, which slows the glue by a tenth.
ABI = {
    "py_limited_api": IS_ABI3,
    "define_macros": [("Py_LIMITED_API", "0x030B0000") if IS_ABI3 else ("Py_GIL_DISABLED", "1")],
}

native = Extension(
    "fastopt._fastopt_c", ["csrc/python/openmp.c"], ["csrc/python"], libraries=["m"], **ABI
)
# cffi's code counts on Python.h for two headers that the stable ABI no longer includes.
native.extra_compile_args = [f"-include{name}.h" for name in ("Python", "stdlib", "string")]
glue = Extension("fastopt._glue", ["csrc/python/glue.c"], [numpy.get_include()], **ABI)


def write_cffi_module(path: Path) -> None:
    ffi = cffi.FFI()
    for header in (HEADER, Path("csrc/python/openmp.h")):
        _, declarations, _ = re.split(r"/\* (?:BEGIN|END) DECLARATIONS.*", header.read_text())
        ffi.cdef(declarations.replace("FASTOPT_API", ""))
    ffi.set_source(native.name, '#include "openmp.h"')
    path.parent.mkdir(parents=True, exist_ok=True)
    ffi.emit_c_code(str(path))


class BuildLibrary(build_ext):
    def initialize_options(self) -> None:
        super().initialize_options()
        if sys.platform == "win32":  # MSVC lacks the vector extensions that the kernels use
            self.compiler = "mingw32"

    def get_libraries(self, extension: Extension) -> list[str]:
        if sys.platform == "win32" and IS_ABI3:  # setuptools would name one version's DLL
            return [*extension.libraries, "python3"]
        return super().get_libraries(extension)

    def run(self) -> None:
        # Taken now, because setuptools clears `inplace` while it builds.
        modules = [Path(self.get_ext_fullpath(module.name)) for module in self.extensions]
        is_developer_build = self.inplace and not self.editable_mode
        self.package_folder = modules[0].parent
        self.archive = self.package_folder / "lib/libfastopt.a"
        self.force = True
        try:
            super().run()
        except (BaseError, CCompilerError, FileNotFoundError) as error:
            if is_developer_build:
                raise
            self.warn(f"fastopt's C backend was not built, so steps will use Numba: {error}")
            for stale in (*modules, self.archive):  # an earlier build's may not match these sources
                stale.unlink(missing_ok=True)
            self.extensions = []

    def build_extensions(self) -> None:
        def compile_one(source: str) -> str:
            return self.compiler.compile([source], self.build_temp, extra_postargs=FLAGS)[0]

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            objects = list(pool.map(compile_one, SOURCES))
        if "AR" in os.environ:  # which setuptools ignores on Windows
            self.compiler.archiver = [*shlex.split(os.environ["AR"]), "rcs"]
        self.archive.unlink(missing_ok=True)  # or ar would keep the objects of deleted sources
        self.compiler.create_static_lib(objects, "fastopt", str(self.archive.parent))
        self.mkpath(str(self.package_folder / "include"))
        self.copy_file(str(HEADER), str(self.package_folder / "include"))

        module = Path(self.build_temp, "_fastopt_c.c")
        write_cffi_module(module)
        native.sources.append(str(module))
        native.extra_objects = objects
        super().build_extensions()


setup(
    ext_modules=[native, glue],
    cmdclass={"build_ext": BuildLibrary},
    options={"bdist_wheel": {"py_limited_api": "cp314"} if IS_ABI3 else {}},
)
