"""LLVM code for the loop IR."""
