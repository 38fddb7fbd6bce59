"""The few calls of the CUDA driver that fastopt makes. Addresses and streams are integers.

Numba compiles the kernels but does not launch them: its dispatcher knows only its own streams and
current device, and takes longer than a small step.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as api

DEFAULT_STREAM = 1  # CU_STREAM_LEGACY
_MAX_ARGUMENTS = 16


def _checked(result: tuple[Any, ...]) -> Any:
    status = result[0]
    if status:
        out_of_memory = status == api.CUresult.CUDA_ERROR_OUT_OF_MEMORY
        raise (MemoryError if out_of_memory else RuntimeError)(f"CUDA failed with {status.name}")
    return result[-1]


class Driver:
    """One device's primary context, which torch, CuPy and Numba use too.

    Call its methods between `enter` and `leave`, from one thread at a time.
    """

    threads = 256  # in a block

    @staticmethod
    def start() -> None:
        _checked(api.cuInit(0))

    @staticmethod
    def current_ordinal() -> int:
        status, device = api.cuCtxGetDevice()
        return 0 if status else int(device)

    @staticmethod
    def ordinal_of(address: int) -> int | None:
        attribute = api.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        status, ordinal = api.cuPointerGetAttribute(attribute, address)
        return None if status else int(ordinal)

    @staticmethod
    def name_of(ordinal: int) -> str:
        return _checked(api.cuDeviceGetName(128, ordinal)).partition(b"\0")[0].decode()

    def __init__(self, ordinal: int) -> None:
        def attribute(name: str) -> int:
            key = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _checked(api.cuDeviceGetAttribute(key, ordinal))

        self.multiprocessors = attribute("MULTIPROCESSOR_COUNT")
        self.has_pools = bool(attribute("MEMORY_POOLS_SUPPORTED"))  # some virtual GPUs have none
        self._capability = tuple(attribute(f"COMPUTE_CAPABILITY_{x}") for x in ("MAJOR", "MINOR"))
        self._context = _checked(api.cuDevicePrimaryCtxRetain(ordinal))
        self._arguments = (ctypes.c_int64 * _MAX_ARGUMENTS)()
        first = ctypes.addressof(self._arguments)
        self._pointers = (ctypes.c_void_p * _MAX_ARGUMENTS)(
            *range(first, first + 8 * _MAX_ARGUMENTS, 8)
        )

    def enter(self) -> None:
        _checked(api.cuCtxPushCurrent(self._context))

    def leave(self) -> None:
        _checked(api.cuCtxPopCurrent())

    def allocate(self, nbytes: int, stream: int) -> int:
        result = api.cuMemAllocAsync(nbytes, stream) if self.has_pools else api.cuMemAlloc(nbytes)
        return int(_checked(result))

    def free(self, address: int, stream: int) -> None:
        with self.beside_captures():
            if self.has_pools:
                _checked(api.cuMemFreeAsync(address, stream))
            else:
                _checked(api.cuStreamSynchronize(stream))
                _checked(api.cuMemFree(address))

    def allocate_pinned(self, nbytes: int) -> int:
        return int(_checked(api.cuMemHostAlloc(nbytes, 0)))

    def pin(self, address: int, nbytes: int) -> None:
        _checked(api.cuMemHostRegister(address, nbytes, api.CU_MEMHOSTREGISTER_PORTABLE))

    def unpin(self, address: int) -> None:
        with self.beside_captures():
            _checked(api.cuMemHostUnregister(address))

    def zero(self, address: int, nbytes: int, stream: int) -> None:
        _checked(api.cuMemsetD8Async(address, 0, nbytes, stream))

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        _checked(api.cuMemcpyAsync(target, source, nbytes, stream))

    def new_event(self) -> Any:
        return _checked(api.cuEventCreate(api.CUevent_flags.CU_EVENT_DISABLE_TIMING.value))

    def record(self, event: Any, stream: int) -> None:
        _checked(api.cuEventRecord(event, stream))

    def follow(self, stream: int, event: Any) -> None:
        """Later work on `stream` starts after `event`."""
        _checked(api.cuStreamWaitEvent(stream, event, 0))

    def has_passed(self, event: Any) -> bool:
        result = api.cuEventQuery(event)
        return result[0] != api.CUresult.CUDA_ERROR_NOT_READY and not _checked(result)

    def wait(self, event: Any) -> None:
        with self.beside_captures():
            _checked(api.cuEventSynchronize(event))

    def wait_for_all(self) -> None:
        _checked(api.cuCtxSynchronize())

    def is_capturing(self, stream: int) -> bool:
        return bool(int(_checked(api.cuStreamIsCapturing(stream))))

    @contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Let this thread allocate, free and wait while a graph is captured on another stream. The
        garbage collector may bring such work at any time."""
        relaxed = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        earlier = _checked(api.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield
        finally:
            _checked(api.cuThreadExchangeStreamCaptureMode(earlier))

    def load(self, name: str, build: Callable[[], Callable[..., None]], lasting: bool) -> Any:
        """The kernel that `build` returns. A `lasting` one is cached on disk under its name."""
        from fastopt.backends.cuda.compile import cubin_of

        cubin = cubin_of(name, build, self._capability, self.threads, lasting)
        module = _checked(api.cuModuleLoadData(cubin))
        (kernel,) = _checked(api.cuModuleEnumerateFunctions(1, module))
        _checked(api.cuFuncLoad(kernel))
        return kernel

    def launch(self, kernel: Any, blocks: int, arguments: Sequence[int], stream: int) -> None:
        self._arguments[: len(arguments)] = list(arguments)
        shape = blocks, 1, 1, self.threads, 1, 1
        _checked(api.cuLaunchKernel(kernel, *shape, 0, stream, ctypes.addressof(self._pointers), 0))
