"""Random programs, which try the compiler. docs/random-programs.md says how to run them."""
