// Checks the tensors of one launch of a watch's kernel, as `describe_in_python` in
// ../../watch/kernel.py does. For a single tensor, it also launches the kernel.
#include "extension.h"

#include <stddef.h>

// As in ../../watch/sums.cu.
#define THREADS 256
#define CHUNK 32768
#define MOST_TENSORS 168
typedef struct {
    uint64_t address;
    int64_t size;
    uint32_t first_block, type;
} Described;
typedef struct {
    uint64_t rows, count;
    Described tensors[MOST_TENSORS];
} Arguments;
#define HEADER_BYTES ((Py_ssize_t)offsetof(Arguments, tensors))
enum { FLOAT32, FLOAT16, BFLOAT16, OTHER_TYPE };
#define ABSENT -1  // as a size

static uint32_t type_of(const TensorView *view) {
    if (view->dtype_code == DLPACK_FLOAT && view->dtype_bits == 32) return FLOAT32;
    if (view->dtype_code == DLPACK_FLOAT && view->dtype_bits == 16) return FLOAT16;
    return view->dtype_code == DLPACK_BFLOAT && view->dtype_bits == 16 ? BFLOAT16 : OTHER_TYPE;
}

// Returns the number of elements if they fill their memory, in any order. Otherwise ABSENT.
static int64_t dense_size(const TensorView *view) {
    int64_t size = 1;
    for (int axis = 0; axis < view->ndim; axis++) size *= view->shape[axis];
    // From the innermost axis out, each must step over all elements of those before it.
    for (int64_t filled = 1; filled < size;) {
        int axis = view->ndim - 1;
        while (axis >= 0 && (view->shape[axis] == 1 || view->strides[axis] != filled)) axis--;
        if (axis < 0) return ABSENT;
        filled *= view->shape[axis];
    }
    return size ? size : ABSENT;
}

static uint32_t blocks_for(const Described *tensor) {
    return (uint32_t)((tensor->size + CHUNK - 1) / CHUNK);
}

// Launch only on what is known to be safe: a bad address would end the user's training.
static bool describe_tensor(PyObject *tensor, int device, uint64_t lowest, Described *found) {
    TensorView view;
    if (!is_tensor(tensor) || constants.dlpack->view(tensor, &view)) return forget(PyExc_Exception);
    bool is_on_device = device < 0 ? view.device_type == DLPACK_CPU
                                   : view.device_type == DLPACK_CUDA && view.device_index == device;
    found->address = (uintptr_t)view.data + view.byte_offset;
    found->size = dense_size(&view);
    found->type = type_of(&view);
    return is_on_device && found->address >= lowest && found->size != ABSENT &&
           found->type != OTHER_TYPE;
}

PyObject *describe_tensors(PyObject *module, PyObject *arguments) {
    PyObject *tensors, *argument;
    int device;
    unsigned long long lowest;
    if (!PyArg_ParseTuple(arguments, "O!iKY", &PyTuple_Type, &tensors, &device, &lowest,
                          &argument)) {
        return NULL;
    }
    Py_ssize_t count = PyTuple_Size(tensors);
    if (count > MOST_TENSORS) return PyErr_Format(PyExc_ValueError, "too many for one launch");
    PyObject *others = PyList_New(0);
    if (!others) return NULL;

    Described described[MOST_TENSORS];
    int64_t sizes[MOST_TENSORS];
    uint32_t blocks = 0;
    for (Py_ssize_t at = 0; at < count; at++) {
        PyObject *tensor = PyTuple_GetItem(tensors, at);
        Described *found = &described[at];
        bool is_usual = tensor != Py_None && describe_tensor(tensor, device, lowest, found);
        if (!is_usual) *found = (Described){.size = ABSENT};
        if (!is_usual && tensor != Py_None) {
            PyObject *index = PyErr_Occurred() ? NULL : PyLong_FromSsize_t(at);
            bool is_noted = index && PyList_Append(others, index) == 0;
            Py_XDECREF(index);
            if (!is_noted) {
                Py_DECREF(others);
                return NULL;
            }
        }
        found->first_block = blocks;
        sizes[at] = found->size;
        if (is_usual) blocks += blocks_for(found);
    }
    Py_ssize_t nbytes = count * sizeof(Described);
    if (PyByteArray_Size(argument) < HEADER_BYTES + nbytes) {
        Py_DECREF(others);
        return PyErr_Format(PyExc_ValueError, "the kernel's argument is too short");
    }
    memcpy(PyByteArray_AsString(argument) + HEADER_BYTES, described, nbytes);
    return Py_BuildValue("Iy#N", blocks, sizes, (Py_ssize_t)(count * sizeof *sizes), others);
}

// As `Kernel.__init__` in ../../watch/kernel.py packs it.
typedef struct {
    DirectLaunch direct;
    void *stream;
    int64_t device;
} Target;

// Adds a tensor to the row at an address, and returns its size as the bytes of an int64. It returns
// None, with nothing launched, for an unusual tensor, on another stream, and under a graph capture.
static PyObject *add_one(PyObject *packed, PyObject *const *given, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "add_one takes a tensor and an address");
    const Target *target = (const Target *)PyBytes_AsString(packed);
    Arguments arguments;  // the kernel reads only `count` of its tensors
    Described *tensor = arguments.tensors;
    arguments.rows = PyLong_AsUnsignedLongLong(given[1]);
    arguments.count = 1;
    tensor->first_block = 0;
    LaunchConfig config = {.grid = {1, 1, 1}, .block = {THREADS, 1, 1}};
    int device = (int)target->device, type = device < 0 ? DLPACK_CPU : DLPACK_CUDA;
    if (!PyErr_Occurred() && !constants.dlpack->current_stream(type, device, &config.stream) &&
        config.stream == target->stream &&
        describe_tensor(given[0], device, constants.lowest_usual_address, tensor)) {
        config.grid[0] = blocks_for(tensor);
        if (launch_directly(&target->direct, &config, &arguments)) {
            return PyBytes_FromStringAndSize((const char *)&tensor->size, sizeof tensor->size);
        }
    }
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *bind_add_one(PyObject *module, PyObject *target) {
    static PyMethodDef method = {"add_one", (PyCFunction)(void (*)(void))add_one, METH_FASTCALL};
    if (PyBytes_Size(target) == sizeof(Target)) return PyCFunction_New(&method, target);
    return PyErr_Format(PyExc_TypeError, "asynclog's extension is out of date: install it again");
}
