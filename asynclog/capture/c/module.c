// The module asynclog.capture._extension, and the constants that Python gives it.
#include "extension.h"

#define VERSION 4  // as `_VERSION` in ../extension.py

Constants constants;
Names names;

static const ExchangeTable *open_table(PyObject *capsule) {
    if (!PyCapsule_IsValid(capsule, DLPACK_CAPSULE)) return NULL;
    const ExchangeTable *table = PyCapsule_GetPointer(capsule, DLPACK_CAPSULE);
    return table->major_version == DLPACK_MAJOR_VERSION && table->view ? table : NULL;
}

static PyCFunction function_of(PyObject *example, const char *name) {
    PyObject *method = PyObject_GetAttrString(example, name);
    bool is_fit =
        method && PyCFunction_Check(method) && PyCFunction_GetFlags(method) == METH_NOARGS;
    PyCFunction function = is_fit ? PyCFunction_GetFunction(method) : NULL;
    Py_XDECREF(method);
    PyErr_Clear();
    return function;
}

static PyObject *configure(PyObject *module, PyObject *arguments) {
    PyObject *table, *tensor, *storage;
    Constants given;
    int version;
    if (!PyArg_ParseTuple(arguments, "iOOOOOOOOLLLLLLL", &version, &table, &tensor, &storage,
                          &given.tensor_type, &given.parameter_type, &given.open, &given.close,
                          &given.flatten, &given.lap, &given.max_held_bytes, &given.release_every,
                          &given.max_nesting, &given.no_step, &given.by_thread,
                          &given.lowest_usual_address)) {
        return NULL;
    }
    if (version != VERSION) return PyErr_Format(PyExc_ImportError, "the extension is out of date");
    given.storage_type = (PyObject *)Py_TYPE(storage);
    if (!(given.dlpack = open_table(table)) || !(given.is_neg = function_of(tensor, "is_neg")) ||
        !(given.storage_offset = function_of(tensor, "storage_offset")) ||
        !(given.untyped_storage = function_of(tensor, "untyped_storage")) ||
        !(given.nbytes = function_of(storage, "nbytes")) ||
        !(given.resizable = function_of(storage, "resizable"))) {
        return PyErr_Format(PyExc_ImportError, "the extension cannot read this torch's tensors");
    }
    Py_INCREF(arguments);  // and with it all that `constants` points to, for ever
    constants = given;
    return Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS},
    {"make_plan", make_plan, METH_VARARGS},
    {"bind", bind_record, METH_VARARGS},
    {"bind_events", bind_events, METH_VARARGS},
    {"read_packed", read_packed, METH_VARARGS},
    {"count_calls", count_calls, METH_VARARGS},
    {"bind_sums", bind_sums, METH_O},
    {NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "asynclog.capture._extension", .m_size = -1,
    .m_methods = functions};

#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))

PyMODINIT_FUNC PyInit__extension(void) {
    bool has_names = INTERN(append) && INTERN(count) && INTERN(event_id) && INTERN(of_caller) &&
                     INTERN(revisit) && INTERN(see_log);
    return has_names ? PyModule_Create(&definition) : NULL;
}
