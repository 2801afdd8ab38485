/* The calling thread's group: where checked calls go to be run. */
#pragma once

#include "op.h"
#include "process.h"

/* Runs `op` now, or at the end of the open group. Takes over whatever `op` owns. */
ncclResult_t group_submit(struct op *op);

/* Passes on the result of a call that was refused. An open group fails with it at its end. */
ncclResult_t group_refuse(ncclResult_t result);

/* Records that the open group, if there is one, is to do `claim` with `comm`. Refuses to mix
 * blocking and non-blocking communicators in that, as RCCL does. */
ncclResult_t group_claim(struct comm *comm, enum claim claim, bool blocking);

static inline bool group_has_claimed(const struct comm *comm, enum claim claim) {
    return comm->claimed_by[claim] == this_thread();
}

void group_start(void);
ncclResult_t group_end(void);
bool group_is_open(void);
