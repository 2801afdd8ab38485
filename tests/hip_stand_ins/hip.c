/* A stand-in for the HIP runtime. "GPU memory" is host memory that it keeps a list of, and a
 * stream is idle unless a test holds it. It shows what we ask of HIP, not how HIP behaves.
 *
 * STAND_IN_HIP_DEVICES       how many GPUs there are (2)
 * STAND_IN_HIP_ARCHITECTURE  their architecture (gfx942)
 * STAND_IN_HIP_STRICT        if set, asking about unknown memory is an error
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, NO_MEMORY, NO_DEVICE = 100, BAD_DEVICE, BAD_HANDLE = 400, BUSY = 600 };
/* The first three after FREE are hipMemoryType's values. */
enum Kind { FREE, PINNED, DEVICE, MANAGED, STREAM, EVENT };
enum { MAX_DEVICES = 16, MAX_OBJECTS = 1024 };

typedef struct Object {
    enum Kind kind;
    int device, priority;
    unsigned flags;
    char *start;
    size_t size;
    _Atomic int status;     /* of a stream: what a query answers */
    struct Object *follows; /* the stream that this event or stream waits for */
} Object;

typedef struct {
    int type, device;
    const void *device_pointer, *host_pointer;
    int is_managed;
    unsigned flags;
} PointerAttributes;

static Object objects[MAX_OBJECTS], null_streams[MAX_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int current, last_error;

static int result(int status) {
    if (status) last_error = status;
    return status;
}

static const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value ? value : otherwise;
}

static int device_count(void) {
    int count = atoi(setting("STAND_IN_HIP_DEVICES", "2"));
    return count < MAX_DEVICES ? count : MAX_DEVICES;
}

static int check_device(int device) {
    if (!device_count()) return result(NO_DEVICE);
    return result(device < 0 || device >= device_count() ? BAD_DEVICE : OK);
}

static int create(Object **out, Object object) {
    object.device = current;
    *out = NULL;
    pthread_mutex_lock(&lock);
    for (Object *slot = objects; slot < objects + MAX_OBJECTS && !*out; slot++)
        if (slot->kind == FREE) *(*out = slot) = object;
    pthread_mutex_unlock(&lock);
    return result(*out ? OK : NO_MEMORY);
}

/* NULL for a handle that we did not give out, such as CUDA's 1 and 2, or one that is destroyed. */
static Object *find(Object *handle, enum Kind kind) {
    if (!handle && kind == STREAM) return &null_streams[current];
    return handle >= objects && handle < objects + MAX_OBJECTS && handle->kind == kind ? handle
                                                                                       : NULL;
}

static int destroy(Object *handle, enum Kind kind) {
    if (!handle || !find(handle, kind)) return result(BAD_HANDLE);
    handle->kind = FREE;
    return OK;
}

static int query(Object *object) {
    if (!object) return result(BAD_HANDLE);
    if (!object->status && object->follows) return result(object->follows->status);
    return result(object->status);
}

static Object *memory_at(const char *address) {
    for (Object *o = objects; o < objects + MAX_OBJECTS; o++)
        if (o->kind != FREE && address >= o->start && address < o->start + o->size) return o;
    return NULL;
}

static int allocate(void **out, size_t size, enum Kind kind) {
    Object *made;
    *out = NULL;
    if (!size) return OK;
    if (posix_memalign(out, 256, size)) return result(NO_MEMORY);
    return create(&made, (Object){.kind = kind, .start = *out, .size = size});
}

const char *hipGetErrorName(int status) { return status ? "hipErrorOfStandIn" : "hipSuccess"; }

const char *hipGetErrorString(int status) {
    return status == NO_DEVICE ? "the stand-in has no GPU" : "the stand-in refused";
}

int hipGetLastError(void) {
    int status = last_error;
    last_error = OK;
    return status;
}

int hipGetDeviceCount(int *count) { return (*count = device_count()) ? OK : result(NO_DEVICE); }
int hipGetDevice(int *device) { return check_device(*device = current); }

int hipSetDevice(int device) {
    int status = check_device(device);
    if (!status) current = device;
    return status;
}

/* A test holds this size and offset against hip-python's own hipDeviceProp_t. */
int hipGetDevicePropertiesR0600(char *properties, int device) {
    memset(properties, 0, 1472);
    strcpy(properties, "stand-in GPU");
    sprintf(properties + 256, "%016x", 0xabc0 + device);
    memcpy(properties + 360, (int[]){9, 4}, 2 * sizeof(int));
    snprintf(properties + 1160, 256, "%s:sramecc+:xnack-",
             setting("STAND_IN_HIP_ARCHITECTURE", "gfx942"));
    return check_device(device);
}

int hipMemGetInfo(size_t *unused, size_t *total) {
    *unused = 1000, *total = 4000 + current;
    return OK;
}

int hipMalloc(void **out, size_t size) { return allocate(out, size, DEVICE); }
int hipHostMalloc(void **out, size_t size, unsigned flags) { return allocate(out, size, PINNED); }

int hipMallocManaged(void **out, size_t size, unsigned flags) {
    return allocate(out, size, MANAGED);
}

int hipFree(void *ptr) {
    Object *memory = memory_at(ptr);
    if (!ptr) return OK;
    if (!memory || memory->start != ptr) return result(INVALID_VALUE);
    memory->kind = FREE;
    free(ptr);
    return OK;
}

int hipMemcpy(void *dst, const void *src, size_t size, int kind) {
    if (kind != 4) return result(INVALID_VALUE); /* only hipMemcpyDefault suits any direction */
    memmove(dst, src, size);
    return OK;
}

int hipPointerGetAttributes(PointerAttributes *out, const void *ptr) {
    Object *memory = memory_at(ptr);
    if (!memory && getenv("STAND_IN_HIP_STRICT")) return result(INVALID_VALUE);
    *out = (PointerAttributes){.device = -2};
    if (memory)
        *out = (PointerAttributes){memory->kind, memory->device, ptr, ptr, memory->kind == MANAGED};
    return OK;
}

int hipStreamCreateWithPriority(Object **out, unsigned flags, int priority) {
    return create(out, (Object){.kind = STREAM, .flags = flags, .priority = priority});
}

int hipStreamDestroy(Object *stream) { return destroy(stream, STREAM); }
int hipStreamQuery(Object *stream) { return query(find(stream, STREAM)); }

int hipStreamSynchronize(Object *stream) {
    int status;
    while ((status = hipStreamQuery(stream)) == BUSY) usleep(1000);
    return status;
}

int hipDeviceSynchronize(void) {
    int status = hipStreamSynchronize(NULL);
    for (Object *o = objects; o < objects + MAX_OBJECTS && !status; o++)
        if (o->kind == STREAM && o->device == current) status = hipStreamSynchronize(o);
    return status;
}

int hipEventCreateWithFlags(Object **out, unsigned flags) {
    return create(out, (Object){.kind = EVENT, .flags = flags});
}

int hipEventDestroy(Object *event) { return destroy(event, EVENT); }
int hipEventQuery(Object *event) { return query(find(event, EVENT)); }

int hipEventRecord(Object *event, Object *stream) {
    if (!find(event, EVENT) || !find(stream, STREAM)) return result(BAD_HANDLE);
    if (event->device != (stream ? stream->device : current)) return result(BAD_HANDLE);
    event->follows = find(stream, STREAM);
    return OK;
}

int hipStreamWaitEvent(Object *stream, Object *event, unsigned flags) {
    if (!find(event, EVENT) || !(stream = find(stream, STREAM))) return result(BAD_HANDLE);
    stream->follows = event->follows;
    return OK;
}

/* What tests use to steer and to look. */

void standInSetStatus(Object *stream, int status) { find(stream, STREAM)->status = status; }
int standInDeviceOf(Object *handle) { return handle->device; }
int standInFlagsOf(Object *handle) { return handle->flags; }
int standInPriorityOf(Object *handle) { return handle->priority; }

int standInLiveObjects(void) {
    int count = 0;
    for (Object *o = objects; o < objects + MAX_OBJECTS; o++) count += o->kind != FREE;
    return count;
}
