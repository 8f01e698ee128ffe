// Packed records are a bytearray of consecutive calls. The user's threads add to it while it is the
// queue's last item, and the worker turns it into rows.
//
// The worker takes the bytearray off the queue before it reads it, and no Python code runs between
// finding the queue's last item and appending to it. So the GIL is the only lock that it needs.
//
// Each call is a `Call`, a `Column` for each value, and a word for each value on the host. They are
// copied in and out, as nothing keeps them aligned.
#include "extension.h"

// As ROW in ../records.py.
#define IN_WORD (-1)
typedef struct {
    uint16_t name;
    uint8_t code, is_first;
    int32_t cell;
    int64_t step;
    double time;
    uint64_t word;
    double rest, weight;
    int64_t order, span;
} Row;

static Py_ssize_t length_of(const Call *call) {
    return sizeof(Call) + call->size * sizeof(Column) +
           (call->size - call->device_size) * sizeof(uint64_t);
}

static char *put(char *to, const void *from, size_t length) {
    return (char *)memcpy(to, from, length) + length;
}

// Returns the queue's last item if that is packed records. Otherwise it queues an empty one.
static PyObject *last_packed(PyObject *items) {
    Py_ssize_t count = PySequence_Size(items);
    PyObject *last = count > 0 ? PySequence_GetItem(items, count - 1) : NULL;
    if (last && PyByteArray_CheckExact(last)) return last;
    Py_XDECREF(last);
    PyObject *packed = PyByteArray_FromStringAndSize(NULL, 0);
    if (packed && !discard(PyObject_CallMethodObjArgs(items, names.append, packed, NULL)))
        Py_CLEAR(packed);
    return packed;
}

bool queue_call(const Plan *plan, const Snapshot *snapshot, Call *call, PyObject *items) {
    call->size = plan->size;
    call->device_size = plan->device_size;
    PyObject *packed = last_packed(items);
    if (!packed) return false;
    Py_ssize_t end = PyByteArray_Size(packed);
    bool has_room = PyByteArray_Resize(packed, end + length_of(call)) == 0;
    if (has_room) {
        char *to = put(PyByteArray_AsString(packed) + end, call, sizeof *call);
        to = put(to, plan->columns, plan->size * sizeof(Column));
        put(to, snapshot->words + HEADER_WORDS + plan->device_size,
            (plan->size - plan->device_size) * sizeof(uint64_t));
    }
    Py_DECREF(packed);
    return has_room;
}

// Writes the rows of the call at `from`. False if one of its values has not arrived.
static bool write_rows(const Call *call, const char *from, Cell *ring, char *to) {
    const char *columns = from + sizeof(Call), *words = columns + call->size * sizeof(Column);
    uint32_t stamp = (uint32_t)stamp_of(call->position);
    Row row = {.cell = IN_WORD, .step = call->step, .time = call->time, .weight = call->weight,
               .span = call->span};
    for (int at = 0; at < call->size; at++) {
        if (at < call->device_size) {
            // A half and its stamp are read at once, as they were written.
            Cell *cell = &ring[cell_of(call->position) + at];
            uint64_t low = cell->low, high = cell->high;
            if (low >> 32 != stamp || high >> 32 != stamp) return false;
            row.word = (uint32_t)low | high << 32;
        } else {
            memcpy(&row.word, words + (at - call->device_size) * sizeof row.word, sizeof row.word);
        }
        Column column;
        memcpy(&column, columns + at * sizeof column, sizeof column);
        row.name = column.name;
        row.code = column.code;
        row.is_first = at == 0;
        row.order = call->position + at;
        to = put(to, &row, sizeof row);
    }
    return true;
}

// See `read_packed` in ../extension.py.
PyObject *read_packed(PyObject *module, PyObject *arguments) {
    PyObject *packed, *rows;
    unsigned long long ring;
    if (!PyArg_ParseTuple(arguments, "YKY", &packed, &ring, &rows)) return NULL;
    Py_ssize_t length = PyByteArray_Size(packed), start = 0;
    for (Call call; start < length; start += length_of(&call)) {
        const char *from = PyByteArray_AsString(packed) + start;
        memcpy(&call, from, sizeof call);
        Py_ssize_t end = PyByteArray_Size(rows);
        if (PyByteArray_Resize(rows, end + call.size * sizeof(Row))) return NULL;
        if (!write_rows(&call, from, (Cell *)(uintptr_t)ring, PyByteArray_AsString(rows) + end)) {
            if (PyByteArray_Resize(rows, end)) return NULL;
            return Py_BuildValue("nnL", start, start + length_of(&call), call.span);
        }
    }
    return Py_BuildValue("nni", length, length, 0);
}

PyObject *count_calls(PyObject *module, PyObject *arguments) {
    PyObject *packed;
    if (!PyArg_ParseTuple(arguments, "Y", &packed)) return NULL;
    Py_ssize_t count = 0, start = 0;
    for (Call call; start < PyByteArray_Size(packed); start += length_of(&call), count++) {
        memcpy(&call, PyByteArray_AsString(packed) + start, sizeof call);
    }
    return PyLong_FromSsize_t(count);
}
