// Does what `Recorder._record` in ../recorder.py does, for a call whose plan is cached. Any other
// call is handed to that method, with no side effect other than unused positions.
#include "extension.h"

#include <math.h>
#include <time.h>

// The parts of one logger, as `bind` is given them.
enum {
    PYTHON_RECORD,
    KNOWN_PLANS,
    HELD,
    RELEASE_STORAGES,
    QUEUE,
    ACQUIRE_LOCK,
    RELEASE_LOCK,
    QUEUE_ITEMS,
    STEPS,
    LOG_LISTENERS,
    SPANS,
    DEFERRED,
    RUN_DEFERRED,
    PART_COUNT,
};
#define PART(index) PyTuple_GetItem(parts, index)

// Where the fields that every call uses lie in their objects, which have `__slots__`. Between
// training steps, looking them up by name would cost half as much as the launch. Python must
// never delete one of them.
static struct {
    Py_ssize_t position, unchecked_until;  // of the queue
    Py_ssize_t fixed, current, highest_given, given_names, more_given_names;  // of the steps
    Py_ssize_t innermost;  // of the spans
} offsets;
#define FIELD(object, name) (*(PyObject **)((char *)(object) + offsets.name))

static void set_field(PyObject **field, PyObject *value) {
    PyObject *old = *field;
    *field = Py_NewRef(value);
    Py_DECREF(old);
}

enum { VALUE, STEP, NAME, WEIGHT, SUMMARY_ONLY, WHEN, ARGUMENT_COUNT };

typedef enum { RECORDED, DECLINED, FAILED } Result;

static Result decline(void) { return PyErr_Occurred() ? FAILED : DECLINED; }

static double now(void) {
    struct timespec time;
    timespec_get(&time, TIME_UTC);
    return (double)(time.tv_sec * 1000000000LL + time.tv_nsec) / 1e9;
}

// Reads all arguments but the value and the name. It runs no Python code.
static bool read_arguments(PyObject *const *arguments, Py_ssize_t count, Call *call) {
    if (count <= WEIGHT || count > ARGUMENT_COUNT) return false;
    PyObject *step = arguments[STEP], *weight = arguments[WEIGHT];
    if (step != Py_None && !(PyLong_CheckExact(step) && PyLong_AsLongLong(step) >= 0)) return false;
    if (is_tensor(weight)) {
        call->weight = NAN;
    } else {
        if (!PyLong_CheckExact(weight) && !PyFloat_CheckExact(weight)) return false;
        call->weight = PyFloat_AsDouble(weight);
        if (!(call->weight >= 0 && call->weight < 1e308)) return false;
    }
    call->span = count > SUMMARY_ONLY ? PyLong_AsLongLong(arguments[SUMMARY_ONLY]) : 0;
    bool has_time = count > WHEN && arguments[WHEN] != Py_None;
    call->time = has_time ? PyFloat_AsDouble(arguments[WHEN]) : now();
    return !PyErr_Occurred();
}

// Returns false if this call needs the full checks in Python.
static bool take_positions(PyObject *queue, const Plan *plan, long long *position) {
    *position = PyLong_AsLongLong(FIELD(queue, position));
    if (*position > PyLong_AsLongLong(FIELD(queue, unchecked_until))) return false;
    PyObject *next = PyLong_FromLongLong(*position + plan->size);
    if (next) set_field(&FIELD(queue, position), next);
    return discard(next);
}

static bool hold_storages(PyObject *parts, const Plan *plan, PyObject *storages,
                          long long position) {
    PyObject *held = PART(HELD);
    PyObject *cell = PyLong_FromLongLong(cell_of(position) + plan->device_size - 1);
    PyObject *stamp = PyLong_FromLongLong(stamp_of(position));
    PyObject *entry = cell && stamp ? PyTuple_Pack(3, cell, stamp, storages) : NULL;
    bool is_held = entry && PyList_Append(held, entry) == 0;
    Py_XDECREF(entry);
    Py_XDECREF(cell);
    Py_XDECREF(stamp);
    if (!is_held || PyList_Size(held) % constants.release_every) return is_held;
    return discard(PyObject_CallNoArgs(PART(RELEASE_STORAGES)));
}

static bool find_span(PyObject *spans, long long *span) {
    *span = PyLong_AsLongLong(FIELD(spans, innermost));
    return *span != constants.by_thread ||
           to_integer(PyObject_CallMethodObjArgs(spans, names.of_caller, NULL), span);
}

// Returns the call's step.
static PyObject *count_step(PyObject *steps, PyObject *given, PyObject *name_ids) {
    PyObject *step = given == Py_None ? FIELD(steps, fixed) : given;
    if (step == Py_None) return PyObject_CallMethodObjArgs(steps, names.count, name_ids, NULL);
    Py_INCREF(step);
    if (PyLong_AsLongLong(step) > PyLong_AsLongLong(FIELD(steps, highest_given))) {
        set_field(&FIELD(steps, current), step);
        set_field(&FIELD(steps, highest_given), step);
        set_field(&FIELD(steps, given_names), name_ids);
        set_field(&FIELD(steps, more_given_names), Py_None);
    } else if (!discard(PyObject_CallMethodObjArgs(steps, names.revisit, step, name_ids, NULL))) {
        Py_CLEAR(step);
    }
    return step;
}

static bool tell_listeners(PyObject *listeners, PyObject *step, PyObject *name_ids) {
    PyObject *copy = PyDict_Keys(listeners);  // as a listener may leave
    bool is_told = copy != NULL;
    for (Py_ssize_t at = 0; is_told && at < PyList_Size(copy); at++) {
        is_told = discard(PyObject_CallMethodObjArgs(PyList_GetItem(copy, at), names.see_log, step,
                                                     name_ids, NULL));
    }
    Py_XDECREF(copy);
    return is_told;
}

// Once the step is counted, no Python code runs until the call is queued, so Ctrl-C cannot come
// between the two.
static bool enqueue(PyObject *parts, const Plan *plan, const Snapshot *snapshot, Call *call,
                    PyObject *given_step) {
    if (call->span) {  // given by the caller: it is for that span's summary only
        call->step = constants.no_step;
        return queue_call(plan, snapshot, call, PART(QUEUE_ITEMS));
    }
    if (!find_span(PART(SPANS), &call->span)) return false;
    PyObject *step = count_step(PART(STEPS), given_step, plan->name_ids);
    if (!step) return false;
    call->step = PyLong_AsLongLong(step);
    bool is_queued = queue_call(plan, snapshot, call, PART(QUEUE_ITEMS));
    PyObject *listeners = PART(LOG_LISTENERS);
    if (is_queued && PyDict_Size(listeners))
        is_queued = tell_listeners(listeners, step, plan->name_ids);
    Py_DECREF(step);
    return is_queued;
}

static Result record_locked(PyObject *parts, const Plan *plan, const Leaves *leaves,
                            Snapshot *snapshot, Call *call, PyObject *step) {
    if (!read_leaves(plan, leaves, snapshot) ||
        !take_positions(PART(QUEUE), plan, &call->position)) {
        return decline();
    }
    if (plan->device_size) {
        if (!start_copy(plan, leaves, snapshot, call->position)) return decline();
        if (!hold_storages(parts, plan, snapshot->to_hold, call->position)) return FAILED;
    }
    return enqueue(parts, plan, snapshot, call, step) ? RECORDED : FAILED;
}

static Result record_by_plan(PyObject *parts, const Plan *plan, const Leaves *leaves, Call *call,
                             PyObject *step) {
    // This check comes first, as in a forked child the lock may never be free.
    if (PyLong_AsLongLong(FIELD(PART(QUEUE), unchecked_until)) < 0) return DECLINED;
    if (!discard(PyObject_CallNoArgs(PART(ACQUIRE_LOCK)))) return FAILED;
    Snapshot snapshot;
    snapshot.to_hold = NULL;
    Result result = record_locked(parts, plan, leaves, &snapshot, call, step);
    Py_XDECREF(snapshot.to_hold);

    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    discard(PyObject_CallNoArgs(PART(RELEASE_LOCK)));
    PyErr_Restore(type, error, traceback);
    return result;
}

static Result record_if_known(PyObject *parts, PyObject *const *arguments, Py_ssize_t count) {
    Call call;
    if (!read_arguments(arguments, count, &call)) {
        PyErr_Clear();
        return DECLINED;
    }
    Leaves leaves;
    leaves.leaf_count = 0;
    PyObject *weight = is_tensor(arguments[WEIGHT]) ? arguments[WEIGHT] : NULL;
    PyObject *key = signature_of(arguments[VALUE], arguments[NAME], weight, &leaves);
    // Owned, as the cache may be emptied while other code runs.
    PyObject *known = key ? Py_XNewRef(PyDict_GetItemWithError(PART(KNOWN_PLANS), key)) : NULL;
    if (key && !known) forget(PyExc_TypeError);  // the name cannot be hashed
    const Plan *plan = known ? unwrap_plan(PyTuple_GetItem(known, 2)) : NULL;
    Result result = plan ? record_by_plan(parts, plan, &leaves, &call, arguments[STEP]) : decline();
    Py_XDECREF(known);
    Py_XDECREF(key);
    release_leaves(&leaves);
    return result;
}

static PyObject *record_in_python(PyObject *parts, PyObject *const *arguments, Py_ssize_t count) {
    PyObject *tuple = PyTuple_New(count);
    if (!tuple) return NULL;
    for (Py_ssize_t at = 0; at < count; at++) PyTuple_SetItem(tuple, at, Py_NewRef(arguments[at]));
    PyObject *result = PyObject_CallObject(PART(PYTHON_RECORD), tuple);
    Py_DECREF(tuple);
    return result;
}

static PyObject *record(PyObject *parts, PyObject *const *arguments, Py_ssize_t count) {
    Result result = record_if_known(parts, arguments, count);
    if (result == DECLINED) return record_in_python(parts, arguments, count);
    if (result == FAILED) return NULL;
    if (PySequence_Size(PART(DEFERRED))) return PyObject_CallNoArgs(PART(RUN_DEFERRED));
    return Py_NewRef(Py_None);
}

// Puts a marker into the field for a moment, and looks for that.
static bool find_field(PyObject *object, const char *name, Py_ssize_t *offset) {
    long long size;
    if (!to_integer(PyObject_GetAttrString((PyObject *)Py_TYPE(object), "__basicsize__"), &size)) {
        return false;
    }
    PyObject *value = PyObject_GetAttrString(object, name), **fields = (PyObject **)object;
    bool is_found = false;
    if (value && PyObject_SetAttrString(object, name, constants.open) == 0) {
        for (size_t at = 0; !is_found && at < size / sizeof *fields; at++) {
            if ((is_found = fields[at] == constants.open)) *offset = at * sizeof *fields;
        }
        is_found &= PyObject_SetAttrString(object, name, value) == 0;
    }
    Py_XDECREF(value);
    return is_found;
}
#define FIND(part, name) find_field(PART(part), #name, &offsets.name)

// Returns `record` for one logger.
PyObject *bind_record(PyObject *module, PyObject *parts) {
    static PyMethodDef definition = {"record", (PyCFunction)(void (*)(void))record, METH_FASTCALL};
    bool is_fit = PyTuple_Size(parts) == PART_COUNT && FIND(QUEUE, position) &&
                  FIND(QUEUE, unchecked_until) && FIND(STEPS, fixed) && FIND(STEPS, current) &&
                  FIND(STEPS, highest_given) && FIND(STEPS, given_names) &&
                  FIND(STEPS, more_given_names) && FIND(SPANS, innermost);
    if (is_fit) return PyCFunction_New(&definition, parts);
    return PyErr_Format(PyExc_TypeError, "asynclog's extension is out of date: install it again");
}
