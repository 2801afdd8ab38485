/* What every file needs. Include it before any system header. */
#pragma once

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#define PRINTF_LIKE(format_index) __attribute__((format(printf, format_index, format_index + 1)))
#define UNUSED __attribute__((unused))

enum { MAX_RANKS = 64, MESSAGE_SIZE = 640, CACHE_LINE = 64 };

/* From this size on, peers read a buffer where it lies. A smaller one that was just written goes as
 * fast through the segment, since the system has to pin each page that it reads. */
enum { DIRECT_BYTES = 2 * 1024 * 1024 };
/* The same for Gather and AllGather of more than two ranks, whose copy into the segment is made by
 * ranks that would be idle, or serves several readers. */
enum { DIRECT_SHARED_BYTES = 8 * DIRECT_BYTES };

/* A set of ranks, one bit each. */
typedef uint64_t ranks_t;

static inline ranks_t only(int rank) { return (ranks_t)1 << rank; }
static inline ranks_t all_of(int nranks) { return ~(ranks_t)0 >> (MAX_RANKS - nranks); }
static inline int lowest(ranks_t ranks) { return __builtin_ctzll(ranks); }
static inline int count_of(ranks_t ranks) { return __builtin_popcountll(ranks); }

#define FOR_EACH_RANK(rank, ranks)                                                                 \
    for (ranks_t rank##_left = (ranks); rank##_left; rank##_left &= rank##_left - 1)               \
        for (int rank = lowest(rank##_left), rank##_once = 1; rank##_once; rank##_once = 0)

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
