from jax import lax
import jax.numpy as jnp
def implicit_root(residual, root):
    return lax.custom_root(residual, root, lambda _, root: root, lambda linear, b: b / linear(jnp.ones_like(b)))
