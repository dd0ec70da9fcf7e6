"""The coupled Riccati recursion as a user would write it in plain JAX, and by hand in Numba.

Both take time-invariant matrices on [s; 1], check nothing, and return gains and values.
"""

import jax
import jax.numpy as jnp
import numba
import numpy as np


def homogeneous(batch):
    """A, B, noise, Q, R and the chain of a batch from `random_problem`."""
    dynamics, cost = jax.device_get((batch.dynamics, batch.cost))
    count, _, modes, n, m = dynamics.B.shape
    A, noise, Q = np.zeros((3, count, modes, n + 1, n + 1), dynamics.A.dtype)
    B, R = np.zeros_like(A[..., :m]), np.zeros_like(A[..., :m, :m]) + cost.R[:, 0]
    A[..., :n, :n], A[..., :n, n], A[..., n, n] = dynamics.A[:, 0], dynamics.offset[:, 0], 1
    B[..., :n, :], noise[..., :n, :n] = dynamics.B[:, 0], dynamics.noise[:, 0]
    Q[..., :n, :n] = cost.Q[:, 0]
    return A, B, noise, Q, R, np.array(batch.chain[:, 0])


def plain_jax(horizon):
    def solve(A, B, noise, Q, R, chain):
        def step(value, _):
            E = jnp.einsum("zy,yij->zij", chain, value)
            reach = B.mT @ E
            N = reach @ A
            gain = -jnp.linalg.solve(R + reach @ B, N)
            value = Q + A.mT @ E @ A + N.mT @ gain
            value = ((value + value.mT) / 2).at[:, -1, -1].add(jnp.sum(noise * E, axis=(1, 2)))
            return value, (gain, value)

        return jax.lax.scan(step, Q, length=horizon, reverse=True)[1]

    return jax.jit(jax.vmap(solve))


def by_hand(modes, size, m, horizon):
    """Sizes are constants to the compiler, so that it can unroll and vectorise."""

    @numba.njit(parallel=True, fastmath=True, error_model="numpy")
    def solve(A, B, noise, Q, R, chain):
        count = len(A)
        gains = np.empty((count, horizon, modes, m, size), A.dtype)
        values = np.empty((count, horizon + 1, modes, size, size), A.dtype)
        for part in numba.prange(_PARTS):
            E, EA = np.empty((size, size), A.dtype), np.empty((size, size), A.dtype)
            reach, N = np.empty((m, size), A.dtype), np.empty((m, size), A.dtype)
            H, K = np.empty((m, m), A.dtype), np.empty((m, size), A.dtype)
            for b in range(part * count // _PARTS, (part + 1) * count // _PARTS):
                values[b, horizon] = Q[b]
                for t in range(horizon - 1, -1, -1):
                    for z in range(modes):
                        zero = constant = A.dtype.type(0)
                        for i in range(size):
                            for j in range(size):
                                total = zero
                                for y in range(modes):
                                    total += chain[b, z, y] * values[b, t + 1, y, i, j]
                                E[i, j] = total
                                constant += total * noise[b, z, i, j]
                        _sums(reach, m, size, size, B[b, z], E)
                        _sums(EA, size, size, size, E, A[b, z])
                        _sums(N, m, size, size, B[b, z], EA)
                        _sums(H, m, m, size, B[b, z], reach.T)
                        _solve_negated(K, m, size, H, R[b, z], N)
                        _sums(E, size, size, size, A[b, z], EA)
                        _sums(EA, size, size, m, N, K)
                        for i in range(size):
                            for j in range(i + 1):
                                total = Q[b, z, i, j] + E[i, j] + EA[i, j]
                                values[b, t, z, i, j] = values[b, t, z, j, i] = total
                            for k in range(m):
                                gains[b, t, z, k, i] = K[k, i]
                        values[b, t, z, size - 1, size - 1] += constant
        return gains, values

    return solve


_PARTS = 16


@numba.njit(inline="always")
def _sums(out, rows, columns, terms, a, b):
    """out = a'b."""
    for i in range(rows):
        for j in range(columns):
            total = a[0, i] * b[0, j]
            for k in range(1, terms):
                total += a[k, i] * b[k, j]
            out[i, j] = total


@numba.njit(inline="always")
def _solve_negated(out, m, size, H, R, N):
    """out = −(H + R)⁻¹N, by Gauss-Jordan elimination in place."""
    for i in range(m):
        for j in range(m):
            H[i, j] += R[i, j]
        for j in range(size):
            out[i, j] = -N[i, j]
    for k in range(m):
        scale = 1 / H[k, k]
        for j in range(m):
            H[k, j] *= scale
        for j in range(size):
            out[k, j] *= scale
        for i in range(m):
            if i != k:
                factor = H[i, k]
                for j in range(m):
                    H[i, j] -= factor * H[k, j]
                for j in range(size):
                    out[i, j] -= factor * out[k, j]
