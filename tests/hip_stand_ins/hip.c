/* A mock of the HIP runtime, enough for hip-python, for our own calls and for the real RCCL.
 * "GPU memory" is host memory that it keeps a list of. Copies happen at once and no kernel runs, so
 * a stream is idle unless a test holds it. It shows what is asked of HIP, not how HIP behaves, but
 * it waits where HIP waits, and it ends the process where HIP would read a destroyed stream.
 *
 * STAND_IN_HIP_DEVICES       how many GPUs the machine has (2)
 * STAND_IN_HIP_ARCHITECTURE  their architecture (gfx942)
 * STAND_IN_HIP_VERSION       the runtime's version code (ROCm 7.2.4's)
 * STAND_IN_HIP_STRICT        if set, asking about unknown memory is an error
 * HIP_VISIBLE_DEVICES        which of them this process sees, by index
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK, INVALID_VALUE, NO_MEMORY, NO_DEVICE = 100, BAD_DEVICE, BAD_HANDLE = 400, BUSY = 600 };
enum { DESTROYED = 709 };
/* The first three after FREE are hipMemoryType's values. */
enum Kind { FREE, PINNED, DEVICE, MANAGED, STREAM, EVENT, DESTROYED_STREAM };
enum { MAX_DEVICES = 16, MAX_OBJECTS = 1 << 16, NON_BLOCKING = 1, FIRST_BUS = 0xe0, PAGE = 4096 };
#define MEMORY_SIZE ((size_t)16 << 30)

/* What a stream or an event comes after. Kernels are numbered from 1 as they are launched. */
typedef struct {
    int kernel, held_kernel;
    struct Object *abort_flag; /* the memory that the held kernel watches */
} Past;

typedef struct Object {
    enum Kind kind;
    int device, priority, capturing;
    unsigned flags;
    char *start;
    size_t size;
    _Atomic int status;     /* of a stream: what a query answers */
    struct Object *follows; /* the stream that this event or stream waits for */
    struct Object *recorded_on;
    Past past;
    int kernels_before; /* how many had been launched when this was made, or last seen to be up */
} Object;

typedef struct {
    int type, device;
    const void *device_pointer, *host_pointer;
    int is_managed;
    unsigned flags;
} PointerAttributes;

static Object objects[MAX_OBJECTS], null_streams[MAX_DEVICES];
static Object *_Atomic objects_end = objects;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local int current, last_error;
static _Atomic int kernels, unordered_kernels, holding, released_kernels;

#define EACH(o) for (Object *o = objects; o < objects_end; o++)

static int result(int status) {
    if (status) last_error = status;
    return status;
}

static const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value ? value : otherwise;
}

int standInMachineDevices(void) {
    int count = atoi(setting("STAND_IN_HIP_DEVICES", "2"));
    return count < MAX_DEVICES ? count : MAX_DEVICES;
}

/* The machine's number for one of this process's GPUs, or -1. */
static int on_machine(int device) {
    const char *list = setting("HIP_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15");
    for (char *end; device >= 0; list = end + (*end == ',')) {
        long number = strtol(list, &end, 10);
        if (end == list || number < 0 || number >= standInMachineDevices()) break;
        if (!device--) return number;
    }
    return -1;
}

static int device_count(void) {
    int count = 0;
    while (count < MAX_DEVICES && on_machine(count) >= 0) count++;
    return count;
}

static int check_device(int device) {
    if (!device_count()) return result(NO_DEVICE);
    return result(device < 0 || device >= device_count() ? BAD_DEVICE : OK);
}

static int create(Object **out, Object object) {
    object.device = current;
    object.kernels_before = kernels;
    *out = NULL;
    pthread_mutex_lock(&lock);
    for (Object *slot = objects; slot < objects + MAX_OBJECTS && !*out; slot++)
        if (slot->kind == FREE) *(*out = slot) = object;
    if (*out == objects_end) objects_end = *out + 1;
    pthread_mutex_unlock(&lock);
    return result(*out ? OK : NO_MEMORY);
}

/* NULL for a handle that we did not give out, such as CUDA's 1 and 2, or a destroyed event. */
static Object *find(Object *handle, enum Kind kind) {
    if (!handle && kind == STREAM) return &null_streams[current];
    if (handle < objects || handle >= objects + MAX_OBJECTS) return NULL;
    if (handle->kind == DESTROYED_STREAM) { /* Since ROCm 7.0, HIP does not check. */
        fprintf(stderr, "mock HIP: the stream %p is used after it was destroyed\n", handle);
        abort();
    }
    return handle->kind == kind ? handle : NULL;
}

/* For queries and waits, which read the stream that the event was last recorded on. */
static Object *find_event_and_stream(Object *handle) {
    Object *event = find(handle, EVENT);
    if (event) find(event->recorded_on, STREAM);
    return event;
}

static int is_running(Past past) {
    pthread_mutex_lock(&lock);
    Object *flag = past.abort_flag;
    int running = past.held_kernel > released_kernels && flag->kind == PINNED &&
                  flag->kernels_before < past.held_kernel;
    pthread_mutex_unlock(&lock);
    return running;
}

/* A real kernel that waits for a peer looks at its abort flag only now and then, so it misses one
 * that is lowered again at once. A held kernel sees the flag only while someone waits for it. */
static void look_at_abort_flag(Past past) {
    pthread_mutex_lock(&lock);
    Object *flag = past.abort_flag;
    if (flag && flag->kind == PINNED && flag->kernels_before < past.held_kernel &&
        *(volatile uint32_t *)flag->start)
        flag->kernels_before = kernels;
    pthread_mutex_unlock(&lock);
}

static void come_after(Object *object, Past past) {
    if (past.kernel > object->past.kernel) object->past.kernel = past.kernel;
    if (is_running(past) && !is_running(object->past)) {
        object->past.abort_flag = past.abort_flag;
        object->past.held_kernel = past.held_kernel;
    }
}

/* The stream, ready for more work. The null stream and the blocking ones wait for each other. */
static Object *enqueue(Object *handle) {
    Object *stream = find(handle, STREAM);
    if (handle && stream && !(stream->flags & NON_BLOCKING))
        come_after(stream, null_streams[stream->device].past);
    if (!handle) EACH(o) {
        if (o->kind == STREAM && o->device == current && !(o->flags & NON_BLOCKING))
            come_after(stream, o->past);
    }
    return stream;
}

static int query(Object *object) {
    if (!object) return result(BAD_HANDLE);
    look_at_abort_flag(object->past);
    int status = !object->status && object->follows ? object->follows->status : object->status;
    return result(!status && is_running(object->past) ? BUSY : status);
}

static int wait_for(Object *object) {
    int status, earlier_error = last_error;
    while ((status = query(object)) == BUSY) usleep(1000);
    last_error = earlier_error;
    return result(status);
}

static int wait_for_device(int device) {
    int status = wait_for(&null_streams[device]);
    EACH(o) if (!status && o->kind == STREAM && o->device == device) status = wait_for(o);
    return status;
}

static Object *memory_at(const char *address) {
    Object *found = NULL;
    pthread_mutex_lock(&lock);
    EACH(o) if (o->kind != FREE && address >= o->start && address < o->start + o->size) found = o;
    pthread_mutex_unlock(&lock);
    return found;
}

static int allocate(void **out, size_t size, enum Kind kind) {
    Object *made;
    *out = NULL;
    if (!size) return OK;
    if (size > MEMORY_SIZE) return result(NO_MEMORY);
    int private = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, private, -1, 0);
    if (start == MAP_FAILED) return result(NO_MEMORY);
    return create(&made, (Object){.kind = kind, .start = *out = start, .size = size});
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

int hipRuntimeGetVersion(int *version) {
    *version = atoi(setting("STAND_IN_HIP_VERSION", "70253211"));
    return OK;
}

int hipGetDeviceCount(int *count) { return (*count = device_count()) ? OK : result(NO_DEVICE); }
int hipGetDevice(int *device) { return check_device(*device = current); }

int hipSetDevice(int device) {
    int status = check_device(device);
    if (!status) current = device;
    return status;
}

static const char *architecture(void) { return setting("STAND_IN_HIP_ARCHITECTURE", "gfx942"); }

/* By hipDeviceAttribute_t. What is not here is 0: the GPU lacks it. */
enum { MAJOR = 23, MINOR = 61, UNITS = 63, SHARED = 74, MOST_SHARED, WARP = 87, CLOCK = 10017 };
static int attribute(int which) {
    const char *name = architecture(), *minor = name + strlen(name) - 2;
    int major = minor - name == 4 ? name[3] - '0' : 10 + name[4] - '0';
    switch (which) {
    case MAJOR: return major;
    case MINOR: return *minor - '0';
    case WARP: return major < 10 ? 64 : 32;
    case UNITS: return 304;
    case SHARED: case MOST_SHARED: return 64 << 10;
    case CLOCK: return 100000;
    default: return 0;
    }
}

int hipDeviceGetAttribute(int *value, int which, int device) {
    *value = attribute(which);
    return check_device(device);
}

/* A test holds this size and the architecture's offset against hip-python's hipDeviceProp_t. */
int hipGetDevicePropertiesR0600(char *properties, int device) {
    static const int offsets[][2] = {{296, SHARED}, {308, WARP}, {360, MAJOR}, {364, MINOR}, {388, UNITS}};
    memset(properties, 0, 1472);
    strcpy(properties, "stand-in GPU");
    sprintf(properties + 256, "%016x", 0xabc0 + device);
    *(size_t *)(properties + 288) = MEMORY_SIZE;
    for (size_t i = 0; i < sizeof offsets / sizeof *offsets; i++)
        *(int *)(properties + offsets[i][0]) = attribute(offsets[i][1]);
    snprintf(properties + 1160, 256, "%s:sramecc+:xnack-", architecture());
    return check_device(device);
}

int hipDeviceGetPCIBusId(char *id, int size, int device) {
    snprintf(id, size, "0000:%02x:00.0", FIRST_BUS + on_machine(device));
    return check_device(device);
}

int hipDeviceGetByPCIBusId(int *device, const char *id) {
    unsigned bus = 0;
    sscanf(id, "%*x:%x", &bus);
    for (*device = 0; *device < device_count(); ++*device)
        if (FIRST_BUS + on_machine(*device) == (int)bus) return OK;
    return result(INVALID_VALUE);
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

/* As a framework's allocator takes memory back: with no wait. */
void standInTakeBack(void *ptr) {
    Object *memory = memory_at(ptr);
    pthread_mutex_lock(&lock);
    munmap(ptr, memory->size);
    memory->kind = FREE;
    pthread_mutex_unlock(&lock);
}

int hipFree(void *ptr) {
    Object *memory = memory_at(ptr);
    if (!ptr) return OK;
    if (!memory || memory->start != ptr) return result(INVALID_VALUE);
    int earlier_error = last_error;
    wait_for_device(memory->device);
    last_error = earlier_error;
    standInTakeBack(ptr);
    return OK;
}

int hipMemcpy(void *dst, const void *src, size_t size, int kind) {
    enum { TO_DEVICE = 1, FROM_DEVICE, ON_DEVICE };
    if (!size) return OK;
    if ((kind == TO_DEVICE || kind == ON_DEVICE) && !memory_at(dst)) return result(INVALID_VALUE);
    if ((kind == FROM_DEVICE || kind == ON_DEVICE) && !memory_at(src)) return result(INVALID_VALUE);
    memmove(dst, src, size);
    return OK;
}

int hipMemcpyAsync(void *dst, const void *src, size_t size, int kind, Object *stream) {
    if (!enqueue(stream)) return result(BAD_HANDLE);
    memmove(dst, src, size);
    return OK;
}

/* The one graph that is being captured. Only its memsets are nodes, which a test can run. */
typedef struct Node { char *dst; int value; size_t size; struct Node *follows; } Node;
static Node nodes[256], *last_node;
static int node_count, captures;

__attribute__((weak)) /* The real RCCL is never told of a capture. */
int hipStreamGetCaptureInfo_v2(Object *stream, int *capturing, uint64_t *id, void **graph,
                               Node ***last, size_t *count) {
    if (!(stream = find(stream, STREAM))) return result(BAD_HANDLE);
    *capturing = stream->capturing;
    if (id) *id = captures;
    if (graph) *graph = stream->capturing ? nodes : NULL;
    if (last && count) *last = &last_node, *count = stream->capturing && last_node;
    return OK;
}

int hipStreamUpdateCaptureDependencies(Object *stream, Node **last, size_t count, unsigned replace) {
    last_node = count ? *last : NULL;
    return result(replace && count < 2 ? OK : INVALID_VALUE);
}

int hipGraphAddDependencies(void *graph, Node **earlier, Node **later, size_t count) {
    (*later)->follows = *earlier;
    return OK;
}

int hipGraphRemoveDependencies(void *graph, Node **earlier, Node **later, size_t count) {
    return result((*later)->follows == *earlier ? INVALID_VALUE : OK); /* its only edge */
}

/* Runs a node, and gives the number of the one that it follows, or -1. */
int standInRunNode(int number) {
    memset(nodes[number].dst, nodes[number].value, nodes[number].size);
    return nodes[number].follows ? nodes[number].follows - nodes : -1;
}

int hipMemsetAsync(char *dst, int value, size_t size, Object *stream) {
    if (!enqueue(stream)) return result(BAD_HANDLE);
    if (stream && stream->capturing && node_count < 256) {
        nodes[node_count] = (Node){dst, value, size, last_node};
        last_node = &nodes[node_count++];
        return OK;
    }
    /* RCCL clears hundreds of megabytes that nothing here reads, so give the pages back instead. */
    size_t dropped = !value && !((uintptr_t)dst % PAGE) && memory_at(dst) ? size / PAGE * PAGE : 0;
    if (dropped && madvise(dst, dropped, MADV_DONTNEED)) dropped = 0;
    memset(dst + dropped, value, size - dropped);
    return OK;
}

int hipMemGetAddressRange(void **start, size_t *size, void *ptr) {
    Object *memory = memory_at(ptr);
    if (!memory) return result(INVALID_VALUE);
    if (start) *start = memory->start;
    if (size) *size = memory->size;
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

int hipPointerGetAttribute(int *out, int which, const void *ptr) {
    enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9 };
    Object *memory = memory_at(ptr);
    if (!memory || (which != MEMORY_TYPE && which != DEVICE_ORDINAL)) return result(INVALID_VALUE);
    *out = which == MEMORY_TYPE ? (int)memory->kind : memory->device;
    return OK;
}

int hipStreamCreateWithPriority(Object **out, unsigned flags, int priority) {
    return create(out, (Object){.kind = STREAM, .flags = flags, .priority = priority});
}

/* Its place is never given out again, so that every later use is seen. */
int hipStreamDestroy(Object *stream) {
    if (!stream || !find(stream, STREAM)) return result(BAD_HANDLE);
    wait_for(stream);
    stream->kind = DESTROYED_STREAM;
    return OK;
}

/* One of the few calls that ask whether a stream exists. */
int hipStreamGetDevice(Object *stream, int *device) {
    if (stream && stream->kind == DESTROYED_STREAM) return result(DESTROYED);
    *device = stream ? stream->device : current;
    return OK;
}

/* A copy to pageable memory waits for the null stream, and meanwhile other threads' calls on streams
 * and events may block, as some do with CUDA. */
static _Atomic int copying;
static void await_copy(void) {
    while (copying) usleep(1000);
}

int standInCopyToPageable(void) {
    copying++;
    int status = wait_for(find(NULL, STREAM));
    copying--;
    return status;
}

int hipStreamQuery(Object *stream) { return query(find(stream, STREAM)); }
int hipStreamSynchronize(Object *stream) { return wait_for(find(stream, STREAM)); }

/* Nothing but memsets is really captured: other work still happens at once. */
int hipStreamIsCapturing(Object *stream, int *capturing) {
    await_copy();
    if (!(stream = find(stream, STREAM))) return result(BAD_HANDLE);
    *capturing = stream->capturing;
    return OK;
}

int hipThreadExchangeStreamCaptureMode(int *mode) { return OK; }

int hipDeviceSynchronize(void) { return wait_for_device(current); }

int hipEventCreateWithFlags(Object **out, unsigned flags) {
    await_copy();
    return create(out, (Object){.kind = EVENT, .flags = flags});
}

int hipEventDestroy(Object *event) {
    if (!find(event, EVENT)) return result(BAD_HANDLE);
    event->kind = FREE;
    return OK;
}

int hipEventQuery(Object *event) { return query(find_event_and_stream(event)); }
int hipEventSynchronize(Object *event) { return wait_for(find_event_and_stream(event)); }

int hipEventRecord(Object *event, Object *stream) {
    await_copy();
    if (!find(event, EVENT) || !find(stream, STREAM)) return result(BAD_HANDLE);
    if (event->device != (stream ? stream->device : current)) return result(BAD_HANDLE);
    stream = enqueue(event->recorded_on = stream);
    event->follows = stream->follows && stream->follows->status ? stream->follows : stream;
    event->past = stream->past;
    return OK;
}

int hipStreamWaitEvent(Object *stream, Object *event, unsigned flags) {
    if (!find(event, EVENT) || !(stream = enqueue(stream))) return result(BAD_HANDLE);
    stream->follows = event->follows;
    come_after(stream, event->past);
    return OK;
}

/* RCCL's kernels take the address of their communicator first. That holds the address of the abort
 * flag, which is the one allocation of four bytes among its fields. */
static Object *abort_flag_of(void **arguments) {
    char **fields = *(char ***)arguments[0];
    Object *communicator = memory_at((char *)fields), *flag;
    for (; communicator && (char *)(fields + 1) <= communicator->start + communicator->size; fields++)
        if ((flag = memory_at(*fields)) && flag->kind == PINNED && flag->size == 4) return flag;
    return NULL;
}

typedef struct { unsigned x, y, z; } Dim3;

int hipLaunchKernel(void *kernel, Dim3 grid, Dim3 block, void **arguments, size_t shared,
                    Object *stream) {
    if (!(stream = enqueue(stream))) return result(BAD_HANDLE);
    int number = ++kernels;
    Object *flag = holding ? abort_flag_of(arguments) : NULL;
    unordered_kernels += stream->past.kernel != number - 1;
    come_after(stream, (Past){number, flag ? number : 0, flag});
    return OK;
}

int hipExtLaunchKernel(void *kernel, Dim3 grid, Dim3 block, void **arguments, size_t shared,
                       Object *stream, Object *start, Object *stop, int flags) {
    int status = hipLaunchKernel(kernel, grid, block, arguments, shared, stream);
    return status || !stop ? status : hipEventRecord(stop, stream);
}

/* What tests use to steer and to look. */

void standInSetStatus(Object *stream, int status) { find(stream, STREAM)->status = status; }
void standInSetCapturing(Object *stream, int on) {
    if ((find(stream, STREAM)->capturing = on)) node_count = 0, last_node = NULL, captures++;
}

int standInDeviceOf(Object *handle) { return handle->device; }
int standInFlagsOf(Object *handle) { return handle->flags; }
int standInPriorityOf(Object *handle) { return handle->priority; }

int standInKernels(void) { return kernels; }

/* How many kernels were free to start before the one launched just before them had ended. */
int standInUnorderedKernels(void) { return unordered_kernels; }

void standInHoldKernels(int hold) {
    if (!(holding = hold)) released_kernels = kernels;
}

/* Those that are held stay so. */
void standInHoldNoMoreKernels(void) { holding = 0; }

int standInLiveObjects(void) {
    int count = 0;
    EACH(o) count += o->kind != FREE && o->kind != DESTROYED_STREAM;
    return count;
}
