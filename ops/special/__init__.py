"""Special functions. Each is a formula of ordinary ops, with its derivative as its rule."""
