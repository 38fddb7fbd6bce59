"""Host arrays that have nothing but DLPack."""

import weakref

import numpy as np
import pytest
from table import bfloat16, each

import fastopt
from fastopt.arrays import dlpack


class Versioned:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class Unversioned(Versioned):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class Edited(Versioned):
    """For what NumPy cannot export: sets some fields of the capsule's struct."""

    def __init__(self, array, **fields):
        self.array, self.fields = array, fields

    def __dlpack__(self, **options):
        capsule = super().__dlpack__(**options)
        for name, value in self.fields.items():
            setattr(dlpack._contents(capsule)[0], name, value)
        return capsule


EXPORTERS = {"versioned": Versioned, "unversioned": Unversioned}


@each("exporter", EXPORTERS)
def test_weights_are_updated_in_place(exporter):
    whole = np.zeros((2, 6), np.float32)
    opt = fastopt.SGD(exporter(whole[:, 1::2].T), lr=1)
    for _ in range(2):
        opt.step(exporter(np.arange(6.0).reshape(3, 2)))
    assert whole.tolist() == [[0, 0, 0, -4, 0, -8], [0, -2, 0, -6, 0, -10]]


@each("exporter", EXPORTERS)
def test_a_view_keeps_the_memory_for_as_long_as_it_lives(exporter):
    array = np.ones(3)
    view, alive = dlpack.host_view(exporter(array)), weakref.ref(array)
    del array
    assert alive() is not None
    del view
    assert alive() is None


def test_bfloat16_is_updated_too():
    weights = np.ones(3, bfloat16)
    fastopt.SGD(Edited(weights.view(np.uint16), code=4), lr=0.5).step(np.ones(3))
    assert weights.tolist() == [0.5] * 3


def test_a_read_only_capsule_is_refused():
    with pytest.raises(ValueError, match=r"odd.* is read-only"):
        fastopt.SGD({"odd": Versioned(np.frombuffer(bytes(8)))})


def test_another_devices_memory_is_refused():
    with pytest.raises(TypeError, match=r"odd.*not in the host's memory"):
        fastopt.SGD({"odd": Edited(np.ones(3), device_type=10)})
