/* What makes a unique id good for one communicator, and only while its maker lives, as in RCCL.
 *
 * A ticket is a listening socket in the maker that has room for one connection and never accepts
 * it. So any process can spend it, once, and the maker needs no thread. */
#pragma once

#include "unique_id.h"

ncclResult_t ticket_issue(struct token token);

/* False, with errno, on failure: ECONNREFUSED if it is spent or its maker has ended. */
bool ticket_spend(struct token token);

/* Closes those of this process's tickets that are spent. */
void tickets_sweep(void);
