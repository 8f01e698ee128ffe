// The files of asynclog.capture._extension share this header. ../extension.py says what it is for.
//
// A function that returns `bool` returns false if the extension cannot handle the call. If an
// exception is then set, `log` must raise it, as it may come from a signal handler.
//
// Do not use Py_RETURN_NONE. In the headers of Python 3.12, it lacks the reference that 3.11 needs.
#pragma once

#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <string.h>

#include "foreign.h"

#define MOST_LEAVES 500  // larger calls are left to Python
#define MOST_KEY_PARTS (2 * MOST_LEAVES)
#define MOST_DIMENSIONS 4

// Set once, by `configure`. Most are the Python side's constants of those names.
typedef struct {
    const ExchangeTable *dlpack;
    PyObject *tensor_type, *parameter_type, *storage_type;
    // The C functions behind methods that are called for each tensor, and take no arguments.
    PyCFunction is_neg, storage_offset, untyped_storage, nbytes, resizable;
    PyObject *open, *close, *flatten;
    long long lap, max_held_bytes, release_every, max_nesting, no_step, by_thread;
    long long lowest_usual_address;
} Constants;
extern Constants constants;

// The names of other methods and attributes, interned.
typedef struct {
    PyObject *append, *count, *event_id, *of_caller, *revisit, *see_log;
} Names;
extern Names names;

// As COLUMN in ../plans.py.
typedef struct {
    uint16_t name;
    uint8_t code, unused;
} Column;

// As in ../../device/ring.py: each half of a value, below its stamp. The device writes at any time.
typedef volatile struct {
    uint64_t low, high;
} Cell;

static inline long long cell_of(long long position) { return position % constants.lap; }
static inline long long stamp_of(long long position) { return position / constants.lap + 1; }

static inline bool is_tensor(PyObject *value) {
    PyObject *type = (PyObject *)Py_TYPE(value);
    return type == constants.tensor_type || type == constants.parameter_type;
}

// Releases a result that may be NULL, and tells whether there was one.
static inline bool discard(PyObject *result) {
    Py_XDECREF(result);
    return result != NULL;
}

// Likewise for a result that should be an int, which it stores.
static inline bool to_integer(PyObject *result, long long *number) {
    if (!result) return false;
    *number = PyLong_AsLongLong(result);
    Py_DECREF(result);
    return *number != -1 || !PyErr_Occurred();
}

// Clears an exception of a type that only means that Python must handle the call. Returns false.
static inline bool forget(PyObject *type) {
    if (PyErr_ExceptionMatches(type)) PyErr_Clear();
    return false;
}

// signature.c

typedef struct {
    int leaf_count;
    PyObject *leaves[MOST_LEAVES];  // owned, as other threads may run and change the mapping
} Leaves;

PyObject *signature_of(PyObject *value, PyObject *name, PyObject *weight, Leaves *leaves);
void release_leaves(Leaves *leaves);

// plan.c

typedef enum { DEVICE_TENSOR, HOST_TENSOR, FLOAT_NUMBER, INTEGER_NUMBER } LeafKind;

typedef struct {
    int index;  // among the call's leaves
    LeafKind kind;
    int size;  // in elements
    PyObject *type;  // of a number
    TensorView like;  // of a tensor, without its pointers
    int64_t shape[MOST_DIMENSIONS];
} Leaf;

// As DirectLaunch in ../../device/kernel.py.
typedef struct {
    LaunchKernel launch;
    IsCapturing is_capturing;
    CurrentContext current_context;
    void *context, *function;
    uint64_t ring;
} DirectLaunch;

typedef struct {
    int size, device_size, leaf_count, device_leaf_count;
    Column *columns;  // behind the leaves
    PyObject *name_ids;
    PyObject *copy;  // the transfer's function, for when there is no direct launch
    DirectLaunch direct;
    Leaf leaves[];  // in the order of the columns, and so those on the device first
} Plan;

PyObject *make_plan(PyObject *module, PyObject *arguments);
const Plan *unwrap_plan(PyObject *capsule);

// snapshot.c

#define MOST_VALUES 1024
#define HEADER_WORDS 2

typedef struct {
    // The kernel's arguments: a header, and the address of each value on the device. The values on
    // the host follow, as they are.
    uint64_t words[HEADER_WORDS + MOST_VALUES];
    PyObject *to_hold;  // a list of storages, if any value is on the device
} Snapshot;

bool read_leaves(const Plan *plan, const Leaves *leaves, Snapshot *snapshot);
bool launch_directly(const DirectLaunch *direct, const LaunchConfig *config, void *argument);
bool start_copy(const Plan *plan, const Leaves *leaves, Snapshot *snapshot, long long position);

// packed.c

typedef struct {
    long long position, step, span;
    double time, weight;
    int size, device_size;
} Call;

bool queue_call(const Plan *plan, const Snapshot *snapshot, Call *call, PyObject *items);
PyObject *read_packed(PyObject *module, PyObject *arguments);
PyObject *count_calls(PyObject *module, PyObject *arguments);

// events.c

PyObject *bind_events(PyObject *module, PyObject *parts);

// record.c

PyObject *bind_record(PyObject *module, PyObject *parts);

// watch.c

PyObject *bind_sums(PyObject *module, PyObject *target);
