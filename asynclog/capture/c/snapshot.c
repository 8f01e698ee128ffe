// Follows a plan, as ../snapshots.py does: checks that the leaves still fit it, reads those on the
// host, and starts copying those on the device into the ring.
#include "extension.h"

static bool read_number(PyObject *number, const Leaf *leaf, uint64_t *word) {
    if ((PyObject *)Py_TYPE(number) != leaf->type) return false;
    if (leaf->kind == INTEGER_NUMBER) {
        long long value = 0;
        bool fits_a_word = to_integer(PyNumber_Long(number), &value);
        *word = (uint64_t)value;
        return fits_a_word || forget(PyExc_OverflowError);
    }
    double value = PyFloat_AsDouble(number);
    memcpy(word, &value, sizeof value);
    return !PyErr_Occurred();
}

// Whether it has the leaf's device, dtype and shape, and is contiguous.
static bool fits(const TensorView *view, const Leaf *leaf) {
    const TensorView *like = &leaf->like;
    if (view->device_type != like->device_type || view->device_index != like->device_index ||
        view->dtype_code != like->dtype_code || view->dtype_bits != like->dtype_bits ||
        view->dtype_lanes != like->dtype_lanes || view->ndim != like->ndim) {
        return false;
    }
    int64_t stride = 1;
    for (int axis = view->ndim - 1; axis >= 0; axis--) {
        if (view->shape[axis] != leaf->shape[axis]) return false;
        if (view->shape[axis] > 1 && view->strides[axis] != stride) return false;
        stride *= view->shape[axis];
    }
    return true;
}

// The storage that was checked last, which neighbouring tensors often share.
typedef struct {
    PyObject *object;
    long long nbytes;
} Storage;

// As `storages_to_hold` in ../../device/reuse.py, but Python handles a large storage.
static bool check_storage(PyObject *tensor, const Leaf *leaf, Storage *last, PyObject *to_hold) {
    PyObject *storage = constants.untyped_storage(tensor, NULL), *previous = last->object;
    bool is_the_same = storage == previous;
    last->object = storage;
    Py_XDECREF(previous);
    if (!storage || (PyObject *)Py_TYPE(storage) != constants.storage_type) return false;
    if (is_the_same) return true;
    if (!to_integer(constants.nbytes(storage, NULL), &last->nbytes) || !last->nbytes) return false;
    long long is_resizable;
    return leaf->kind == HOST_TENSOR ||
           (last->nbytes <= constants.max_held_bytes &&
            to_integer(constants.resizable(storage, NULL), &is_resizable) &&
            (!is_resizable || PyList_Append(to_hold, storage) == 0));
}

#define UNREAD_OFFSET -1

// Whether its storage has not shrunk. This skips a device's scalar, as the Python path does.
static bool is_backed(PyObject *tensor, const Leaf *leaf, const Storage *storage,
                      long long *offset) {
    return (leaf->kind == DEVICE_TENSOR && leaf->size == 1) ||
           (to_integer(constants.storage_offset(tensor, NULL), offset) &&
            (*offset + leaf->size) * (leaf->like.dtype_bits / 8) <= storage->nbytes);
}

// A storage may have a size but no memory, as a ZeroTensor's.
// A view of it has its offset for an address.
static bool has_memory(PyObject *tensor, uintptr_t address, size_t width, long long offset) {
    if (offset == UNREAD_OFFSET) {
        if (address >= (uint64_t)constants.lowest_usual_address) return true;
        if (!to_integer(constants.storage_offset(tensor, NULL), &offset)) return false;
    }
    return address != (uint64_t)offset * width;
}

// Stores each element's address or, on the host, its bytes.
static bool read_tensor(PyObject *tensor, const Leaf *leaf, Storage *storage, PyObject *to_hold,
                        uint64_t *words) {
    long long is_negated, offset = UNREAD_OFFSET;
    if (!is_tensor(tensor) || !to_integer(constants.is_neg(tensor, NULL), &is_negated) ||
        is_negated || !check_storage(tensor, leaf, storage, to_hold) ||
        !is_backed(tensor, leaf, storage, &offset)) {
        return forget(PyExc_RuntimeError);  // it has no storage
    }
    TensorView view;  // last, as it is valid only until other code runs
    if (constants.dlpack->view(tensor, &view) || !view.data || !fits(&view, leaf)) {
        return forget(PyExc_Exception);
    }
    size_t width = view.dtype_bits / 8;
    const char *element = view.data + view.byte_offset;
    if (!has_memory(tensor, (uintptr_t)element, width, offset)) return forget(PyExc_RuntimeError);
    for (int at = 0; at < leaf->size; at++, element += width) {
        words[at] = leaf->kind == DEVICE_TENSOR ? (uintptr_t)element : 0;
        if (leaf->kind == HOST_TENSOR) memcpy(&words[at], element, width);
    }
    return true;
}

// Launch only on what is known to be safe: a bad address would end the user's training.
bool read_leaves(const Plan *plan, const Leaves *leaves, Snapshot *snapshot) {
    if (leaves->leaf_count != plan->leaf_count) return false;
    if (plan->device_size && !(snapshot->to_hold = PyList_New(0))) return false;
    uint64_t *words = snapshot->words + HEADER_WORDS;
    Storage storage = {NULL, 0};
    bool all_fit = true;
    for (int at = 0; all_fit && at < plan->leaf_count; at++) {
        const Leaf *leaf = &plan->leaves[at];
        PyObject *value = leaves->leaves[leaf->index];
        all_fit = leaf->type ? read_number(value, leaf, words)
                             : read_tensor(value, leaf, &storage, snapshot->to_hold, words);
        words += leaf->size;
    }
    Py_XDECREF(storage.object);
    return all_fit;
}

// Python deals with a graph capture, another device or thread, and a launch that fails.
bool launch_directly(const DirectLaunch *direct, const LaunchConfig *config, void *argument) {
    void *context = NULL;
    int is_capturing = 0;  // the default stream never is
    bool is_launched;

    Py_BEGIN_ALLOW_THREADS  // a launch waits while the device's queue is full
    is_launched = direct->current_context(&context) == 0 && context == direct->context &&
                  (!config->stream || direct->is_capturing(config->stream, &is_capturing) == 0) &&
                  !is_capturing && direct->launch(config, direct->function, &argument, NULL) == 0;
    Py_END_ALLOW_THREADS
    return is_launched;
}

static bool launch(const Plan *plan, Snapshot *snapshot, long long cell, long long stamp) {
    const TensorView *like = &plan->leaves[0].like;
    LaunchConfig config = {.grid = {1, 1, 1}, .block = {(unsigned)plan->device_size, 1, 1}};
    snapshot->words[0] = plan->direct.ring + (uint64_t)cell * sizeof(Cell);
    snapshot->words[1] = (uint64_t)stamp;
    if (constants.dlpack->current_stream(like->device_type, like->device_index, &config.stream)) {
        return false;
    }
    return launch_directly(&plan->direct, &config, snapshot->words);
}

bool start_copy(const Plan *plan, const Leaves *leaves, Snapshot *snapshot, long long position) {
    long long cell = cell_of(position), stamp = stamp_of(position);
    if (plan->direct.launch) return launch(plan, snapshot, cell, stamp);

    PyObject *tensors = PyTuple_New(plan->device_leaf_count);
    if (!tensors) return false;
    for (int at = 0; at < plan->device_leaf_count; at++) {
        PyTuple_SetItem(tensors, at, Py_NewRef(leaves->leaves[plan->leaves[at].index]));
    }
    return discard(PyObject_CallFunction(plan->copy, "N()LL", tensors, cell, stamp));
}
