/* Reads where a torch tensor lies through DLPack's C exchange table, which needs no torch header
 * and is far cheaper than making a NumPy view. The structs restate DLPack 1.x's ABI. */
#pragma once

#include <Python.h>
#include <stdbool.h>

/* Runs a statement while no other thread changes two objects. A GIL sees to that by itself. */
#ifdef Py_GIL_DISABLED
#define WHILE_HOLDING(first, second, statement)    \
    do {                                           \
        Py_BEGIN_CRITICAL_SECTION2(first, second); \
        statement;                                 \
        Py_END_CRITICAL_SECTION2();                \
    } while (0)
#else
#define WHILE_HOLDING(first, second, statement) statement
#endif

enum { DLPACK_CPU = 1, DLPACK_CUDA = 2 };
enum { ON_HOST = -1 }; /* in the place of a CUDA device's number */
enum { DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4 };

typedef struct {
    char *data;
    int32_t device_type, device_id, ndim;
    uint8_t code, bits;
    uint16_t lanes;
    const int64_t *shape, *strides; /* in elements */
    uint64_t byte_offset;
} dlpack_tensor;

typedef struct {
    uint32_t major, minor;
    const void *unused[4];
    int (*describe)(void *object, dlpack_tensor *out);
} dlpack_exchange;

/* Exact types only: the table says nothing of subclasses that wrap other tensors. */
static PyObject *_Atomic tensor_type, *_Atomic parameter_type;
static const dlpack_exchange *_Atomic exchange;

static PyObject *loaded_attribute(const char *module_name, const char *name) {
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), module_name);
    PyObject *found = module ? PyObject_GetAttrString(module, name) : NULL;
    PyErr_Clear();
    return found;
}

/* Finds the table once torch is loaded. A torch too old to have one leaves tensors to Python.
 * Threads that race here store the same values, and `parameter_type` says that all are stored. */
static void meet_torch(void) {
    PyObject *parameter = parameter_type ? NULL : loaded_attribute("torch.nn", "Parameter");
    if (!parameter) return;
    tensor_type = loaded_attribute("torch", "Tensor");
    PyObject *capsule = PyObject_GetAttrString(parameter, "__dlpack_c_exchange_api__");
    const dlpack_exchange *table =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    if (table && table->major == 1 && table->describe) exchange = table;
    parameter_type = parameter;
}

/* A lazily negated view skips every other float, so only one of a single element can look dense. */
static bool is_negated(PyObject *object) {
    PyObject *answer = PyObject_CallMethod(object, "is_neg", NULL);
    bool negated = answer != Py_False;
    Py_XDECREF(answer);
    if (!answer) PyErr_Clear();
    return negated;
}

/* A tensor whose storage was freed lies at its offset from address 0. Few others lie that low. */
static bool is_freed(PyObject *object, const dlpack_tensor *t) {
    uintptr_t start = (uintptr_t)t->data + t->byte_offset;
    if (start >> 40) return false;
    PyObject *offset = PyObject_CallMethod(object, "storage_offset", NULL);
    bool freed = !offset || PyLong_AsSize_t(offset) * (t->bits / 8u) == start;
    Py_XDECREF(offset);
    PyErr_Clear();
    return freed;
}

/* Whether `object` is a plain tensor on `device`. If so, `out` describes it. */
static bool describe_tensor(PyObject *object, int device, dlpack_tensor *out) {
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (!exchange || (type != tensor_type && type != parameter_type)) return false;
    if (exchange->describe(object, out) != 0) return PyErr_Clear(), false;
    return device == ON_HOST ? out->device_type == DLPACK_CPU
                             : out->device_type == DLPACK_CUDA && out->device_id == device;
}

/* The words of torch's own object for a tensor, or NULL. torch gives its address as `_cdata`, and
 * reading that attribute once shows whether the Python object starts with the same address. */
static const uintptr_t *inner_object(PyObject *object) {
    static _Atomic enum { UNKNOWN, FIRST_WORD, ELSEWHERE } place;
    PyObject *type = (PyObject *)Py_TYPE(object);
    if (type != tensor_type && type != parameter_type) return NULL;
    const uintptr_t *first_word = *(const uintptr_t **)(object + 1);
    if (place == UNKNOWN) {
        PyObject *address = PyObject_GetAttrString(object, "_cdata");
        place = address && PyLong_AsVoidPtr(address) == first_word ? FIRST_WORD : ELSEWHERE;
        Py_XDECREF(address);
        PyErr_Clear();
    }
    return place == FIRST_WORD ? first_word : NULL;
}

/* After a backward pass a model's tensors are out of the cache, and waiting for each in turn costs
 * more than reading it. So a loop at `i` asks for later items, one level of pointers at a time: the
 * Python object, torch's object, and where its first `pointers` lead (the storage, and then the
 * gradient's place and the version). These are hints, and change no result. */
static void prefetch_ahead(PyObject *list, Py_ssize_t i, Py_ssize_t length, int pointers) {
    if (i + 18 >= length) return;
    __builtin_prefetch(PyList_GetItem(list, i + 18));
    const uintptr_t *far = inner_object(PyList_GetItem(list, i + 12));
    for (int word = 0; far && word < 24; word += 7) __builtin_prefetch(far + word);
    const uintptr_t *near = inner_object(PyList_GetItem(list, i + 6));
    for (int word = 2; near && word < 2 + pointers; word++)
        __builtin_prefetch((const char *)near[word]),
            __builtin_prefetch((const char *)near[word] + 63);
}
