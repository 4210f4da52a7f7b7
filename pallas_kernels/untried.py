"""The switch for kernels that have been interpreted and compiled, but have not run on a GPU."""

import os

import jax

VARIABLE = "LCATTN_UNTRIED_KERNELS"

wanted = jax.make_user_context(default_value=os.environ.get(VARIABLE) == "1")
