/* The entry points for pre-multiplied sums, registrations and memory.
 *
 * All data is copied through the segment, so a registration only records its buffer. */
#include "comm.h"

#include <limits.h>
#include <search.h>

#include "process.h"
#include "reduce.h"

enum { ALLOCATION_ALIGNMENT = 4096 };

static const char *const KIND_NAMES[] = {
    [REDUCTION] = "reduction", [REGISTRATION] = "registration", [WINDOW] = "window"};

/* Keys are unique in the process, so one from another communicator is refused. They fit an int. */
static uint64_t new_key(void) {
    static _Atomic uint64_t issued;
    return ncclNumOps + issued++ % (INT_MAX - ncclNumOps);
}

static ncclResult_t add(ncclComm_t handle, struct resource fields, uint64_t *key) {
    struct comm *comm;
    ncclResult_t result = comm_acquire_formed(handle, &comm);
    if (result) return result;
    *key = fields.key = new_key();
    process_lock();
    const bool added = comm_add(comm, fields);
    process_unlock();
    comm_release(comm);
    return added ? ncclSuccess : out_of_memory();
}

/* Gives the resource's address, or with no place for that, removes the resource. */
static ncclResult_t look_up_or_remove(ncclComm_t handle, unsigned kind, uint64_t key,
                                      void **address) {
    struct comm *comm;
    ncclResult_t result = comm_acquire(handle, &comm);
    if (result) return result;
    process_lock();
    struct resource *resource = comm_find(comm, kind, key);
    if (!resource) {
        result = set_error(ncclInvalidArgument,
                           "This communicator has no such %s. Release each one once, on the "
                           "communicator that made it.",
                           KIND_NAMES[kind]);
    } else if (address) {
        *address = resource->address;
    } else {
        comm_remove(comm, resource);
    }
    process_unlock();
    comm_release(comm);
    return result;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    if (!op) return null_argument("The new reduction's address");
    if (!scalar) return null_argument("The scalar");
    if (type >= ncclNumTypes || residence > ncclScalarHostImmediate)
        return set_error(ncclInvalidArgument,
                         "Got data type %d and residence %d. Pass 0 to %d, and 0 or 1.", (int)type,
                         (int)residence, ncclNumTypes - 1);
    struct resource reduction = {.kind = REDUCTION, .type = type};
    if (residence == ncclScalarDevice) reduction.address = scalar;
    else memcpy(&reduction.value, scalar, type_size(type));
    uint64_t key = 0;
    ncclResult_t result = add(comm, reduction, &key);
    if (!result) *op = (ncclRedOp_t)key;
    return result;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    return look_up_or_remove(comm, REDUCTION, op, NULL);
}

static ncclResult_t register_buffer(ncclComm_t comm, unsigned kind, void *buffer, size_t size,
                                    void **handle) {
    if (!handle) return null_argument("The new handle's address");
    if (!buffer && size) return null_argument("The buffer");
    uint64_t key = 0;
    ncclResult_t result = add(comm, (struct resource){.kind = kind, .address = buffer}, &key);
    *handle = (void *)(uintptr_t)key;
    return result;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t size, void **handle) {
    return register_buffer(comm, REGISTRATION, buffer, size, handle);
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle) {
    return handle ? look_up_or_remove(comm, REGISTRATION, (uintptr_t)handle, NULL) : ncclSuccess;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t size,
                                    ncclWindow_t *window, int flags UNUSED) {
    return register_buffer(comm, WINDOW, buffer, size, window);
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
    return window ? look_up_or_remove(comm, WINDOW, (uintptr_t)window, NULL) : ncclSuccess;
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **buffer) {
    if (!buffer) return null_argument("The result's address");
    return look_up_or_remove(comm, WINDOW, (uintptr_t)window, buffer);
}

/* The live allocations, so that freeing anything else is an error and not a crash. */
static void *allocations;

static int compare_addresses(const void *a, const void *b) {
    return ((uintptr_t)a > (uintptr_t)b) - ((uintptr_t)a < (uintptr_t)b);
}

ncclResult_t ncclMemAlloc(void **buffer, size_t size) {
    if (!buffer) return null_argument("The result's address");
    void *memory = *buffer = NULL;
    if (!size) return ncclSuccess;
    if (posix_memalign(&memory, ALLOCATION_ALIGNMENT, size) != 0)
        return set_error(ncclSystemError, "Could not allocate %zu bytes. Ask for less.", size);
    process_lock();
    bool recorded = tsearch(memory, &allocations, compare_addresses);
    process_unlock();
    if (!recorded) {
        free(memory);
        return out_of_memory();
    }
    *buffer = memory;
    return ncclSuccess;
}

ncclResult_t ncclMemFree(void *buffer) {
    if (!buffer) return ncclSuccess;
    process_lock();
    bool known = tdelete(buffer, &allocations, compare_addresses);
    process_unlock();
    if (!known)
        return set_error(ncclInvalidArgument,
                         "%p is not a live allocation of this library. Free each one once.",
                         buffer);
    free(buffer);
    return ncclSuccess;
}
