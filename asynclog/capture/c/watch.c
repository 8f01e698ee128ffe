// Checks some tensors and launches a watch's kernel on them, as `Kernel._launch` in
// ../../watch/kernel.py does.
#include "extension.h"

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

// As `Kernel.__init__` in ../../watch/kernel.py packs it.
typedef struct {
    DirectLaunch direct;
    void *stream;
    int64_t device;
} Target;

static bool launch(const Target *target, LaunchConfig *config, Arguments *arguments) {
    int device = (int)target->device, type = device < 0 ? DLPACK_CPU : DLPACK_CUDA;
    return constants.dlpack->current_stream(type, device, &config->stream) == 0 &&
           config->stream == target->stream && launch_directly(&target->direct, config, arguments);
}

enum { ROWS, TENSORS, LOWEST_ADDRESS, ARGUMENT_COUNT };

// Returns the tensors' sizes, and the indices of those that the kernel may not read. It returns
// None, with nothing launched, on another stream, and wherever `launch_directly` declines.
static PyObject *try_launch(PyObject *packed, PyObject *const *given, Py_ssize_t given_count) {
    Py_ssize_t count = given_count == ARGUMENT_COUNT ? PyTuple_Size(given[TENSORS]) : -1;
    if (count < 0 || count > MOST_TENSORS) {
        return PyErr_Format(PyExc_TypeError, "a launch takes up to %d tensors", MOST_TENSORS);
    }
    const Target *target = (const Target *)PyBytes_AsString(packed);
    Arguments arguments;  // the kernel reads only `count` of its tensors
    arguments.rows = PyLong_AsUnsignedLongLong(given[ROWS]);
    arguments.count = count;
    uint64_t lowest = PyLong_AsUnsignedLongLong(given[LOWEST_ADDRESS]);
    LaunchConfig config = {.grid = {0, 1, 1}, .block = {THREADS, 1, 1}};
    int device = (int)target->device;
    if (PyErr_Occurred()) return NULL;

    int64_t sizes[MOST_TENSORS];
    PyObject *others = PyList_New(0);
    for (Py_ssize_t at = 0; others && at < count; at++) {
        PyObject *tensor = PyTuple_GetItem(given[TENSORS], at);
        Described *found = &arguments.tensors[at];
        bool is_usual = tensor != Py_None && describe_tensor(tensor, device, lowest, found);
        if (!is_usual) *found = (Described){.size = ABSENT};
        if (!is_usual && tensor != Py_None) {
            PyObject *index = PyErr_Occurred() ? NULL : PyLong_FromSsize_t(at);
            if (!index || PyList_Append(others, index)) Py_CLEAR(others);
            Py_XDECREF(index);
        }
        sizes[at] = found->size;
        found->first_block = config.grid[0];
        if (is_usual) config.grid[0] += (found->size + CHUNK - 1) / CHUNK;
    }
    if (!others) return NULL;
    if (config.grid[0] && !launch(target, &config, &arguments)) {
        Py_DECREF(others);
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    }
    return Py_BuildValue("y#N", sizes, (Py_ssize_t)(count * sizeof *sizes), others);
}

// Returns `try_launch` for one stream.
PyObject *bind_sums(PyObject *module, PyObject *target) {
    static PyMethodDef method = {"try_launch", (PyCFunction)(void (*)(void))try_launch,
                                 METH_FASTCALL};
    if (PyBytes_Size(target) == sizeof(Target)) return PyCFunction_New(&method, target);
    return PyErr_Format(PyExc_TypeError, "asynclog's extension is out of date: install it again");
}
