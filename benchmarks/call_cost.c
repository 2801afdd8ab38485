/* The loops that call_cost.py compares Python with. They get the library's functions by address. */

#include <Python.h>

enum { FLOAT32 = 7, SUM = 0 };

typedef int all_reduce_fn(void*, void*, size_t, int, int, void*, void*);
typedef int transfer_fn(void*, size_t, int, int, void*, void*);
typedef int group_fn(void);

int all_reduce_loop(long calls, all_reduce_fn* all_reduce, void* data, size_t count, void* comm) {
    int status = 0;
    while (calls--) status |= all_reduce(data, data, count, FLOAT32, SUM, comm, NULL);
    return status;
}

typedef int record_fn(void*, void*);
typedef int wait_fn(void*, void*, unsigned);

int ordered_loop(long calls, all_reduce_fn* all_reduce, void* data, size_t count, void* comm,
                 record_fn* record, wait_fn* wait, void* event, void* stream) {
    int status = 0;
    while (calls--) {
        status |= record(event, NULL);
        status |= wait(stream, event, 0);
        status |= all_reduce(data, data, count, FLOAT32, SUM, comm, stream);
        status |= record(event, stream);
        status |= wait(NULL, event, 0);
    }
    return status;
}

int group_loop(long groups, long pairs, group_fn* start, group_fn* end, transfer_fn* send,
               transfer_fn* recv, void* from, void* to, size_t count, void* comm) {
    int status = 0;
    while (groups--) {
        status |= start();
        for (long pair = 0; pair < pairs; pair++) {
            status |= send(from, count, FLOAT32, 0, comm, NULL);
            status |= recv((float*)to + pair * count, count, FLOAT32, 0, comm, NULL);
        }
        status |= end();
    }
    return status;
}

static struct {
    all_reduce_fn* all_reduce;
    void *data, *comm;
    size_t count;
} fixed;

static PyObject* call_fixed(PyObject* self, PyObject* const* arguments, Py_ssize_t count) {
    PyThreadState* thread = PyEval_SaveThread();
    fixed.all_reduce(fixed.data, fixed.data, fixed.count, FLOAT32, SUM, fixed.comm, NULL);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

/* The least that any binding can cost: a function that reads no argument and checks nothing. It
 * does release the GIL, since a call can wait for a rank in another thread. */
PyObject* empty_binding(all_reduce_fn* all_reduce, void* data, size_t count, void* comm) {
    static PyMethodDef method = {"call_fixed", (PyCFunction)(void*)call_fixed, METH_FASTCALL};
    fixed.all_reduce = all_reduce, fixed.data = data, fixed.count = count, fixed.comm = comm;
    return PyCFunction_New(&method, NULL);
}

#if __has_include(<valgrind/callgrind.h>)
#include <valgrind/callgrind.h>

/* Has callgrind write the instructions of this work to its next file. */
void counted(void (*work)(void)) {
    CALLGRIND_START_INSTRUMENTATION;
    CALLGRIND_ZERO_STATS;
    work();
    CALLGRIND_DUMP_STATS;
}
#endif
