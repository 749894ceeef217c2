"""Loading native code, and the memory and threads that it runs on."""
