/* Unique ids. An id is only a random name: making one opens nothing and starts nothing. */
#pragma once

#include "base.h"

/* Names one communicator's sockets. */
struct token {
    uint64_t words[2];
};

ncclResult_t id_create(ncclUniqueId *id);
ncclResult_t token_create(struct token *token);

/* A new name on which all who know `parent`, `a` and `b` agree without talking. */
struct token token_derive(struct token parent, uint64_t a, uint64_t b);

/* Refuses an id that is damaged, or from another library, machine or user. */
ncclResult_t token_from_id(const ncclUniqueId *id, struct token *token);
