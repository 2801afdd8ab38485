/* How ranks that share a token come to share a segment.
 *
 * Whichever rank claims the token first is the host. It makes the segment and passes its
 * descriptor to each of the others. The communicator is formed once all have mapped it. */
#pragma once

#include "join.h"

/* Takes a reference to `parent`, which may be NULL. */
struct join *join_create(struct comm *comm, struct comm *parent, enum origin origin);
void join_free(struct join *join);

enum progress join_advance(struct join *join);

/* Looks for ranks that will never come. It makes system calls, so call it now and then. */
void join_inspect(struct join *join);

/* Sleeps until a socket has news. False, at once, if the join is not waiting on one. */
bool join_sleep(const struct join *join, double seconds);

/* Closes the sockets of a join that is over, and tells the parent's ranks if it failed. */
void join_finish(struct join *join);

ranks_t join_awaited(const struct join *join);
