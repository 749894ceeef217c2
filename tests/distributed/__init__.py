"""Tests of collectives and data parallelism. Jobs are real, and run on this host alone."""
