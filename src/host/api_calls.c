/* The entry points of collectives, Send and Recv: they check arguments and submit. */
#include "group.h"
#include "process.h"
#include "reduce.h"

/* No buffer is this large, and sums of a few such sizes do not overflow. */
#define MAX_BYTES ((size_t)1 << 56)

struct arguments {
    enum kind kind;
    const void *send;
    void *recv;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int peer;
    const void *bias;
    const size_t *send_counts, *send_starts, *recv_counts, *recv_starts;
};

static ncclResult_t check_count(size_t count, ncclDataType_t type) {
    if (count < MAX_BYTES / sizeof(uint64_t)) return ncclSuccess;
    return set_error(ncclInvalidArgument,
                     "%zu elements of %s cannot fit in memory. Check for a negative count.", count,
                     name_type(type));
}

static ncclResult_t resolve_reduction(struct op *op, ncclRedOp_t handle) {
    op->call.op = handle < ncclNumOps ? (uint8_t)handle : PRE_MUL_SUM;
    if (handle < ncclNumOps) return ncclSuccess;
    process_lock();
    const struct resource *found = comm_find(op->comm, REDUCTION, handle);
    const struct resource reduction = found ? *found : (struct resource){0};
    process_unlock();
    if (!found)
        return set_error(ncclInvalidArgument,
                         "%d is not a reduction of this communicator. Pass a built-in one, or one "
                         "created on this communicator and not yet destroyed.",
                         (int)handle);
    if (reduction.type != op->call.type)
        return set_error(ncclInvalidArgument,
                         "The pre-multiplied sum was created for %s, not %s. Create one per dtype.",
                         name_type(reduction.type), name_type(op->call.type));
    op->factor_address = reduction.address;
    op->factor = reduction.value;
    return ncclSuccess;
}

static ncclResult_t check_buffers(const struct op *op) {
    const enum kind kind = op->call.kind;
    const bool is_root = op->call.peer == op->comm->rank;
    const bool reads = kind != RECV && (is_root || (kind != BROADCAST && kind != SCATTER));
    const bool writes = kind != SEND && (is_root || (kind != REDUCE && kind != GATHER));
    if (!op->total) return ncclSuccess;
    if (reads && !op->send) return null_argument("The send buffer");
    if (writes && !op->recv) return null_argument("The receive buffer");
    if (kind == ALL_REDUCE_WITH_BIAS && !op->bias) return null_argument("The bias");
    return ncclSuccess;
}

static ncclResult_t copy_spans(struct op *op, const struct arguments *given) {
    if (!given->send_counts || !given->send_starts || !given->recv_counts || !given->recv_starts)
        return null_argument("An array of counts or displacements");
    struct spans spans = {0};
    for (int rank = 0; rank < op->comm->nranks; rank++) {
        const size_t sizes[] = {
            spans.send_counts[rank] = given->send_counts[rank],
            spans.recv_counts[rank] = given->recv_counts[rank],
            spans.send_starts[rank] = given->send_starts[rank],
            spans.recv_starts[rank] = given->recv_starts[rank],
        };
        for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
            if (check_count(sizes[i], given->type)) return ncclInvalidArgument;
        if (spans.send_counts[rank] && !op->send) return null_argument("The send buffer");
        if (spans.recv_counts[rank] && !op->recv) return null_argument("The receive buffer");
    }
    if (!(op->spans = malloc(sizeof spans))) return out_of_memory();
    *op->spans = spans;
    return ncclSuccess;
}

static ncclResult_t prepare(struct op *op, const struct arguments *given) {
    const struct comm *comm = op->comm;
    ncclResult_t result;
    if (comm->finalized)
        return set_error(ncclInvalidUsage, "The communicator was finalized. Create a new one.");
    if (comm_is_revoked(comm))
        return set_error(ncclInvalidUsage,
                         "The communicator was revoked. Split, shrink or destroy it.");
    if (given->type >= ncclNumTypes)
        return set_error(ncclInvalidArgument, "%d is not a data type. Pass one from 0 to %d.",
                         (int)given->type, ncclNumTypes - 1);
    if (given->peer < 0 || given->peer >= comm->nranks)
        return set_error(ncclInvalidArgument,
                         "%s: %s %d is out of range. Pass a rank from 0 to %d.",
                         name_kind(given->kind), kind_has_root(given->kind) ? "root" : "peer",
                         given->peer, comm->nranks - 1);
    if ((result = check_count(given->count, given->type))) return result;

    op->call = (struct signature){
        .count = given->count, .kind = given->kind, .type = given->type, .peer = given->peer};
    op->total = given->count * type_size(given->type);
    if (given->kind == ALL_TO_ALL_V) return copy_spans(op, given);
    if ((result = resolve_reduction(op, given->op))) return result;
    return check_buffers(op);
}

static ncclResult_t call(ncclComm_t handle, const struct arguments *given) {
    struct op op = {.send = given->send, .recv = given->recv, .bias = given->bias};
    ncclResult_t result = comm_acquire(handle, &op.comm);
    if (result) return group_refuse(result);
    if ((result = comm_check_ready(op.comm)) || (result = prepare(&op, given))) {
        comm_fail_on_refusal(op.comm, result);
        comm_release(op.comm);
        return group_refuse(result);
    }
    return group_submit(&op);
}

#define CALL(comm, ...) call(comm, &(struct arguments){__VA_ARGS__})

ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, hipStream_t stream UNUSED) {
    return CALL(comm, ALL_REDUCE, send, recv, count, type, .op = op);
}

ncclResult_t ncclAllReduceWithBias(const void *send, void *recv, size_t count, ncclDataType_t type,
                                   ncclRedOp_t op, ncclComm_t comm, hipStream_t stream UNUSED,
                                   const void *bias) {
    return CALL(comm, ALL_REDUCE_WITH_BIAS, send, recv, count, type, .op = op, .bias = bias);
}

ncclResult_t ncclReduce(const void *send, void *recv, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, hipStream_t stream UNUSED) {
    return CALL(comm, REDUCE, send, recv, count, type, .op = op, .peer = root);
}

ncclResult_t ncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, hipStream_t stream UNUSED) {
    return CALL(comm, REDUCE_SCATTER, send, recv, count, type, .op = op);
}

ncclResult_t ncclBroadcast(const void *send, void *recv, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, hipStream_t stream UNUSED) {
    return CALL(comm, BROADCAST, send, recv, count, type, .peer = root);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       hipStream_t stream UNUSED) {
    return CALL(comm, BROADCAST, buffer, buffer, count, type, .peer = root);
}

ncclResult_t ncclAllGather(const void *send, void *recv, size_t count, ncclDataType_t type,
                           ncclComm_t comm, hipStream_t stream UNUSED) {
    return CALL(comm, ALL_GATHER, send, recv, count, .type = type);
}

ncclResult_t ncclGather(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                        ncclComm_t comm, hipStream_t stream UNUSED) {
    return CALL(comm, GATHER, send, recv, count, type, .peer = root);
}

ncclResult_t ncclScatter(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, hipStream_t stream UNUSED) {
    return CALL(comm, SCATTER, send, recv, count, type, .peer = root);
}

ncclResult_t ncclAlltoAll(const void *send, void *recv, size_t count, ncclDataType_t type,
                          ncclComm_t comm, hipStream_t stream UNUSED) {
    return CALL(comm, ALL_TO_ALL, send, recv, count, .type = type);
}

ncclResult_t ncclAlltoAllv(const void *send, const size_t *sendcounts, const size_t *sdispls,
                           void *recv, const size_t *recvcounts, const size_t *rdispls,
                           ncclDataType_t type, ncclComm_t comm, hipStream_t stream UNUSED) {
    return CALL(comm, ALL_TO_ALL_V, send, recv, .type = type, .send_counts = sendcounts,
                .send_starts = sdispls, .recv_counts = recvcounts, .recv_starts = rdispls);
}

/* The spelling of RCCL up to ROCm 7.2. */
__typeof__(ncclAlltoAll) ncclAllToAll __attribute__((alias("ncclAlltoAll")));
__typeof__(ncclAlltoAllv) ncclAllToAllv __attribute__((alias("ncclAlltoAllv")));

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, hipStream_t stream UNUSED) {
    return CALL(comm, SEND, send, NULL, count, type, .peer = peer);
}

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      hipStream_t stream UNUSED) {
    return CALL(comm, RECV, NULL, recv, count, type, .peer = peer);
}
