"""A rank's part of a program, as one process can work it out without a job."""

from opgraph.compiler.ir.loops import Kind
from opgraph.compiler.pipeline import optimize, to_loops
from opgraph.compiler.spmd.partition import Partition
from opgraph.compiler.spmd.scheme import Scheme
from opgraph.executor.cpu.host import host_target
from opgraph.framework import Data


def graph_of(program, fetches, mesh, rank=0, microbatches=1, shard_parameters=False):
    partition = Partition(program, Scheme.of(program, mesh, microbatches, shard_parameters))
    return partition.for_rank(partition.spread([program.var(x) for x in fetches]), rank)


def loops_of(program, *arguments, **options):
    graph, target = graph_of(program, *arguments, **options), host_target()
    sources = program.global_block().sources()
    kinds = [Kind.INPUT if isinstance(x, Data) else Kind.STATE for x in sources]
    return to_loops(optimize(graph, target.without_retries()), kinds, target)
