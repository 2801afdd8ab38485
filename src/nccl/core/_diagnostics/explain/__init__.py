"""Working out, from what is known of the ranks, who waits for whom."""
