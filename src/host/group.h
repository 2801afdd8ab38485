/* The calling thread's group: where checked calls go to be run. */
#pragma once

#include "op.h"

/* Runs `op` now, or at the end of the open group. Takes over whatever `op` owns. */
ncclResult_t group_submit(struct op *op);

/* Passes on the result of a call that was refused. An open group fails with it at its end. */
ncclResult_t group_refuse(ncclResult_t result);

void group_start(void);
ncclResult_t group_end(void);
bool group_is_open(void);
