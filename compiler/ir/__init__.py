"""The two forms that a program takes between its graph and its code.

First `builder` lowers each op to *stages* (`stages`). A stage gives a value as a formula of its
indices, such as `y[i, j] = exp(x[i, j])`, and does not yet say whether that value is ever stored.
Then `compiler/schedule` turns the stages into the *loop IR* (`loops`): buffers, and kernels made of
loops over them, from which a back end emits code.

Both forms are written in the same scalar expressions (`expr`) and index arithmetic (`index`).
`text` prints the loop IR, as `opgraph show --stage loops` does.
"""
