"""The protobuf schema of programs, and the code generated from it."""
