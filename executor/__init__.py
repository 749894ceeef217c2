"""Running programs: the executor, its plans, and a back end for each kind of place.

For each program and list of fetches, the `Executor` makes a *plan* and keeps it. The plain `Plan`
runs the reference kernels op by op. A `CompiledPlan` has the compiler make the loop IR for its
target, and lists those steps in a `Schedule`, which an `Execution` walks through on each run. The
folders `cpu` and `cuda` add what differs between devices: the code of the kernels, and the memory.
"""
