"""Running programs: the executor, its plans, and a back end for each kind of place."""
