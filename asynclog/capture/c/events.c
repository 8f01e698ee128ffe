// Records and reads the timing events of a `DeviceClock` in ../../device/clocks.py, through
// NVIDIA's driver. Torch makes and owns the events. Python deals with all that is unusual.
#include "extension.h"

#define NOT_READY 600

// As `_direct_clock` in ../extension.py packs it.
typedef struct {
    RecordEvent record;
    ElapsedTime elapsed_time;
    IsCapturing is_capturing;
    CurrentContext current_context;
    void *context;
    int32_t device_type, device_index;
} DirectEvents;

// The parts of one clock, as `bind_events` is given them.
enum { DIRECT_EVENTS, SPARE_EVENTS, SLOW_MILLISECONDS, PART_COUNT };
#define PART(index) PyTuple_GetItem(parts, index)

static const DirectEvents *direct_of(PyObject *parts) {
    return (const DirectEvents *)PyBytes_AsString(PART(DIRECT_EVENTS));
}

// Returns NULL for an event that was never recorded, or with an exception set.
static void *handle_of(PyObject *event) {
    long long handle = 0;
    return to_integer(PyObject_GetAttr(event, names.event_id), &handle) ? (void *)(intptr_t)handle
                                                                        : NULL;
}

// Returns a spare event, recorded on the current stream. It returns None if there is no spare one,
// under a graph capture, on another device, and if the driver fails.
static PyObject *try_mark(PyObject *parts, PyObject *unused) {
    const DirectEvents *direct = direct_of(parts);
    void *context = NULL, *stream = NULL;
    int is_capturing = 0;  // the default stream never is
    if (direct->current_context(&context) || context != direct->context) return Py_NewRef(Py_None);
    if (constants.dlpack->current_stream(direct->device_type, direct->device_index, &stream)) {
        return NULL;
    }
    if (stream && (direct->is_capturing(stream, &is_capturing) || is_capturing)) {
        return Py_NewRef(Py_None);
    }
    PyObject *spare = PART(SPARE_EVENTS);
    Py_ssize_t last = PyList_Size(spare) - 1;
    if (last < 0) return Py_NewRef(Py_None);
    // An event that fails stays in the list, as a forked child must not free it.
    PyObject *event = Py_NewRef(PyList_GetItem(spare, last));
    void *handle = handle_of(event);
    if (handle && direct->record(handle, stream) == 0 && PySequence_DelItem(spare, last) == 0) {
        return event;
    }
    Py_DECREF(event);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *milliseconds(PyObject *parts, PyObject *const *marks, Py_ssize_t count) {
    if (count != 2) return PyErr_Format(PyExc_TypeError, "milliseconds takes two marks");
    void *start = handle_of(marks[0]), *end = start ? handle_of(marks[1]) : NULL;
    if (PyErr_Occurred()) return NULL;
    float elapsed;
    int status = end ? direct_of(parts)->elapsed_time(&elapsed, start, end) : -1;
    if (status == 0) return PyFloat_FromDouble(elapsed);
    if (status == NOT_READY) return Py_NewRef(Py_None);
    return PyObject_CallFunctionObjArgs(PART(SLOW_MILLISECONDS), marks[0], marks[1], NULL);
}

// Returns `try_mark` and `milliseconds` for one clock.
PyObject *bind_events(PyObject *module, PyObject *parts) {
    static PyMethodDef definitions[] = {
        {"try_mark", try_mark, METH_NOARGS},
        {"milliseconds", (PyCFunction)(void (*)(void))milliseconds, METH_FASTCALL},
    };
    if (PyTuple_Size(parts) != PART_COUNT || !PyBytes_Check(PART(DIRECT_EVENTS)) ||
        PyBytes_Size(PART(DIRECT_EVENTS)) != sizeof(DirectEvents) ||
        !PyList_Check(PART(SPARE_EVENTS))) {
        return PyErr_Format(PyExc_TypeError,
                            "asynclog's extension is out of date: install it again");
    }
    return Py_BuildValue("NN", PyCFunction_New(&definitions[0], parts),
                         PyCFunction_New(&definitions[1], parts));
}
