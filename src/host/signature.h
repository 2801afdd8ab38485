/* What ranks must agree on about a call, and how a message shows it. */
#pragma once

#include "error.h"

enum kind {
    ALL_REDUCE,
    ALL_REDUCE_WITH_BIAS,
    REDUCE,
    REDUCE_SCATTER,
    BROADCAST,
    ALL_GATHER,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    ALL_TO_ALL_V,
    SPLIT,
    SEND,
    RECV,
    JOIN, /* a new communicator's rendezvous */
};

/* Stands for every pre-multiplied sum, since each rank has its own handle and factor. */
enum { PRE_MUL_SUM = ncclNumOps };

/* Fields that a kind of call lacks are zero. */
struct __attribute__((packed, aligned(4))) signature {
    uint64_t count;
    uint8_t kind;
    uint8_t type;
    uint8_t op;
    uint8_t peer; /* the root of a collective */
};

static inline bool kind_reduces(enum kind kind) { return kind <= REDUCE_SCATTER; }

static inline bool kind_has_root(enum kind kind) {
    return kind == REDUCE || kind == BROADCAST || kind == GATHER || kind == SCATTER;
}

const char *name_kind(enum kind kind);
const char *name_type(ncclDataType_t type);

/* "Reduce(count=4, dtype=float32, op=sum, root=0)". */
struct phrase name_call(struct signature call);
