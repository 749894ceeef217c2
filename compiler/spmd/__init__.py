"""The passes of data parallelism, which make one rank's graph out of a whole program."""
