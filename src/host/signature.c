#include "signature.h"

#include <stdio.h>

const char *name_kind(enum kind kind) {
    static const char *const names[] = {
        "AllReduce", "AllReduceWithBias", "Reduce",   "ReduceScatter", "Broadcast", "AllGather",
        "Gather",    "Scatter",           "AlltoAll", "AlltoAllv",     "CommSplit", "Send",
        "Recv",      "CommInit",
    };
    return kind <= JOIN ? names[kind] : "?";
}

const char *name_type(ncclDataType_t type) {
    static const char *const names[] = {
        "int8",    "uint8",   "int32",   "uint32",   "int64",         "uint64",
        "float16", "float32", "float64", "bfloat16", "float8_e4m3fn", "float8_e5m2",
    };
    return type < ncclNumTypes ? names[type] : "?";
}

static const char *name_op(unsigned op) {
    static const char *const names[] = {"sum", "prod", "max", "min", "avg", "premulsum"};
    return op <= PRE_MUL_SUM ? names[op] : "?";
}

struct phrase name_call(struct signature call) {
    struct phrase phrase;
    char count[32] = "", op[16] = "", peer[16] = "";
    if (call.kind == SPLIT || call.kind == JOIN) {
        snprintf(phrase.text, sizeof phrase.text, "%s", name_kind(call.kind));
        return phrase;
    }
    if (call.kind != ALL_TO_ALL_V)
        snprintf(count, sizeof count, "count=%llu, ", (unsigned long long)call.count);
    if (kind_reduces(call.kind)) snprintf(op, sizeof op, ", op=%s", name_op(call.op));
    if (kind_has_root(call.kind)) snprintf(peer, sizeof peer, ", root=%d", call.peer);
    if (call.kind == SEND || call.kind == RECV) snprintf(peer, sizeof peer, ", peer=%d", call.peer);
    snprintf(phrase.text, sizeof phrase.text, "%s(%sdtype=%s%s%s)", name_kind(call.kind), count,
             name_type(call.type), op, peer);
    return phrase;
}
