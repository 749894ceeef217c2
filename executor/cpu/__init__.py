"""The CPU back end: LLVM code for the loop IR, and the threads that run it."""
