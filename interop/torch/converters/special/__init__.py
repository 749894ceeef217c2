"""Special functions, as formulas of ordinary ops in float64.

Their gradients, of every order, are those of the formulas.
"""

from . import bessel, gamma, normal
