/* Runs a batch of operations, on any number of communicators, to its end. */
#pragma once

#include "op.h"

/* Gives the first failure. An interruptible batch consults the wait hook. */
ncclResult_t engine_run(struct op *ops, size_t count, bool interruptible);
