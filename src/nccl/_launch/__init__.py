"""Joining the ranks of a job: launchers, the exchange of the unique id, and choosing a GPU."""
