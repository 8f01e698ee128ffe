// A call plan in the extension's form. It is made once, from the first call, and never changes.
#include "extension.h"

static void free_plan(PyObject *capsule) {
    Plan *plan = PyCapsule_GetPointer(capsule, NULL);
    for (int at = 0; at < plan->leaf_count; at++) Py_XDECREF(plan->leaves[at].type);
    Py_DECREF(plan->name_ids);
    Py_DECREF(plan->copy);
    PyMem_Free(plan);
}

const Plan *unwrap_plan(PyObject *capsule) {
    return PyCapsule_CheckExact(capsule) ? PyCapsule_GetPointer(capsule, NULL) : NULL;
}

static bool describe_leaf(PyObject *example, bool is_on_device, bool is_integer, Leaf *leaf) {
    leaf->size = 1;
    if (!is_tensor(example)) {
        leaf->kind = is_integer ? INTEGER_NUMBER : FLOAT_NUMBER;
        leaf->type = Py_NewRef((PyObject *)Py_TYPE(example));
        return true;
    }
    leaf->kind = is_on_device ? DEVICE_TENSOR : HOST_TENSOR;
    TensorView *view = &leaf->like;
    if (constants.dlpack->view(example, view) || view->ndim > MOST_DIMENSIONS) return false;
    for (int axis = 0; axis < view->ndim; axis++) {
        leaf->shape[axis] = view->shape[axis];
        leaf->size *= (int)view->shape[axis];
    }
    view->data = NULL;
    view->shape = view->strides = NULL;
    return true;
}

static bool describe_leaves(PyObject *examples, PyObject *order, Plan *plan) {
    int size = 0;
    for (int at = 0; at < plan->leaf_count; at++) {
        Leaf *leaf = &plan->leaves[at];
        int is_integer;
        if (!PyArg_ParseTuple(PyTuple_GetItem(order, at), "ip", &leaf->index, &is_integer)) {
            return false;
        }
        PyObject *example = PyTuple_GetItem(examples, leaf->index);
        if (!example || !describe_leaf(example, size < plan->device_size, is_integer, leaf)) {
            return false;
        }
        plan->device_leaf_count += leaf->kind == DEVICE_TENSOR;
        size += leaf->size;
    }
    return size == plan->size;
}

// Returns a capsule, or None if Python handles such calls. See `compile_plan` in ../extension.py.
PyObject *make_plan(PyObject *module, PyObject *arguments) {
    PyObject *examples, *order, *columns, *name_ids, *copy;
    int device_size;
    unsigned long long launch, is_capturing, current_context, context, function, ring;
    if (!PyArg_ParseTuple(arguments, "O!O!SOiO(KKKKKK)", &PyTuple_Type, &examples, &PyTuple_Type,
                          &order, &columns, &name_ids, &device_size, &copy, &launch,
                          &is_capturing, &current_context, &context, &function, &ring)) {
        return NULL;
    }
    Py_ssize_t leaf_count = PyTuple_Size(order), size = PyBytes_Size(columns) / sizeof(Column);
    if (!size || size > MOST_VALUES || leaf_count > MOST_LEAVES) return Py_NewRef(Py_None);

    Plan *plan = PyMem_Calloc(1, sizeof(Plan) + leaf_count * sizeof(Leaf) + size * sizeof(Column));
    if (!plan) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(plan, NULL, free_plan);
    if (!capsule) {
        PyMem_Free(plan);
        return NULL;
    }
    plan->size = (int)size;
    plan->device_size = device_size;
    plan->leaf_count = (int)leaf_count;
    plan->columns =
        memcpy(plan->leaves + leaf_count, PyBytes_AsString(columns), size * sizeof(Column));
    plan->name_ids = Py_NewRef(name_ids);
    plan->copy = Py_NewRef(copy);
    plan->direct = (DirectLaunch){
        .launch = (LaunchKernel)(uintptr_t)launch,
        .is_capturing = (IsCapturing)(uintptr_t)is_capturing,
        .current_context = (CurrentContext)(uintptr_t)current_context,
        .context = (void *)(uintptr_t)context,
        .function = (void *)(uintptr_t)function,
        .ring = ring,
    };
    if (describe_leaves(examples, order, plan)) return capsule;
    PyErr_Clear();  // DLPack has no name for some devices and dtypes
    Py_DECREF(capsule);
    return Py_NewRef(Py_None);
}
