/* Large collectives, in which ranks read each other's buffers.
 *
 * Such a call goes in rounds. In a step each rank offers the address of its data, and then reads
 * what it needs of the others'. A last step keeps every buffer in place until all have read. */
#pragma once

#include "op.h"

/* How many rounds the call takes, or 0 if it goes through the outboxes. The same on all ranks. */
int direct_rounds(const struct op *op);

void direct_offer(const struct op *op, struct outbox *outbox);

/* Whether all ranks have made an offer in this step. */
bool direct_is_agreed(const struct op *op);

/* Reads some more. FINISHED ends the round. */
enum progress direct_read(struct op *op);
