/* How the ranks of a parent agree on its child's token, and learn that the child will never form.
 */
#pragma once

#include "join.h"

void child_plan_split(struct join *join, const struct split_vote *votes);

/* Makes the token of the parent's next grow, and tells whether a token is that one. */
ncclResult_t child_invite(struct comm *parent, struct token *token);
bool child_is_invited(const struct comm *parent, struct token token);

/* Tries to plan a join that is not planned yet. True if it is now planned, or has failed. */
bool child_plan(struct join *join);

/* Fails the child if a rank of the parent has gone, given up or disagrees. */
void child_inspect(struct join *join);

/* Tells the parent's other ranks how the join has ended. */
void child_finish(const struct join *join);
