// Builds a call's signature and leaves, as `signature_of` in ../plan_cache.py does.
#include "extension.h"

#define MAPPING_FLAG (1 << 6)  // Py_TPFLAGS_MAPPING: the type matches a mapping in `match`

typedef struct {
    int count;
    PyObject *parts[MOST_KEY_PARTS];  // owned
} Signature;

static bool add_mapping(PyObject *mapping, Signature *key, Leaves *leaves, int depth);

static bool add_part(Signature *key, PyObject *part) {
    if (key->count == MOST_KEY_PARTS) return false;
    key->parts[key->count++] = Py_NewRef(part);
    return true;
}

static bool add_leaf(Leaves *leaves, PyObject *leaf) {
    if (leaves->leaf_count == MOST_LEAVES) return false;
    leaves->leaves[leaves->leaf_count++] = Py_NewRef(leaf);
    return true;
}

static bool add_value(PyObject *value, Signature *key, Leaves *leaves, int depth) {
    if (!(PyType_GetFlags(Py_TYPE(value)) & MAPPING_FLAG)) return add_leaf(leaves, value);
    Py_INCREF(value);  // Python code may run from here on
    bool is_added = add_mapping(value, key, leaves, depth) &&
                    (depth == 0 || add_part(key, constants.close));
    Py_DECREF(value);
    return is_added;
}

static bool add_mapping(PyObject *mapping, Signature *key, Leaves *leaves, int depth) {
    if (depth == constants.max_nesting || !add_part(key, constants.open)) return false;
    PyObject *name, *value;
    if (PyDict_CheckExact(mapping)) {
        for (Py_ssize_t at = 0; PyDict_Next(mapping, &at, &name, &value);) {
            if (!add_part(key, name) || !add_value(value, key, leaves, depth + 1)) return false;
        }
        return true;
    }
    PyObject *items = PyMapping_Items(mapping);
    bool is_added = items != NULL;
    for (Py_ssize_t at = 0; is_added && at < PyList_Size(items); at++) {
        PyObject *item = PyList_GetItem(items, at);
        is_added = PyTuple_Check(item) && PyTuple_Size(item) == 2 &&
                   add_part(key, PyTuple_GetItem(item, 0)) &&
                   add_value(PyTuple_GetItem(item, 1), key, leaves, depth + 1);
    }
    Py_XDECREF(items);
    return is_added;
}

// A mapping has raised. If it is at fault, the full check raises a clearer error instead.
static void explain(PyObject *value, PyObject *name) {
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    if (discard(PyObject_CallFunctionObjArgs(constants.flatten, value, name, NULL))) {
        PyErr_Restore(type, error, traceback);
    } else {
        Py_DECREF(type);
        Py_XDECREF(error);
        Py_XDECREF(traceback);
    }
}

// Returns the key, or NULL. `weight` is NULL unless it is a tensor. The caller releases the leaves.
PyObject *signature_of(PyObject *value, PyObject *name, PyObject *weight, Leaves *leaves) {
    Signature key;
    key.parts[0] = PyList_CheckExact(name) ? PyList_AsTuple(name) : Py_NewRef(name);
    if (!key.parts[0]) return NULL;
    key.count = 1;
    bool is_built = add_part(&key, weight ? Py_False : Py_True) &&
                    add_value(value, &key, leaves, 0) && (!weight || add_leaf(leaves, weight));
    if (!is_built && PyErr_ExceptionMatches(PyExc_Exception)) explain(value, name);
    PyObject *tuple = is_built ? PyTuple_New(key.count) : NULL;
    for (int at = 0; at < key.count; at++) {
        if (tuple) {
            PyTuple_SetItem(tuple, at, key.parts[at]);
        } else {
            Py_DECREF(key.parts[at]);
        }
    }
    return tuple;
}

void release_leaves(Leaves *leaves) {
    while (leaves->leaf_count) Py_DECREF(leaves->leaves[--leaves->leaf_count]);
}
