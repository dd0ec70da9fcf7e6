from mjls_jax.model.parts import *
from mjls_jax.model.problem import *
from mjls_jax.model.policy import Policy
from mjls_jax.model.random import random_problem
from mjls_jax.passes.evaluate import evaluate
from mjls_jax.passes.simulate import simulate
from mjls_jax.control.nominal import solve
