"""Padded Gaussian mixtures: tilts, reduction, forecasts and multiple-model filters."""

from mjls_jax.mixtures.filters import Estimate, Sensor, as_belief, gpb1, gpb2, imm
from mjls_jax.mixtures.forecasting import Forecast, forecast
from mjls_jax.mixtures.reduction import merge, prune
from mjls_jax.mixtures.tilting import Tilt, reweight, smallest_alpha, tilt
from mjls_jax.model.mixture import Mixture

__all__ = [
    "Estimate",
    "Forecast",
    "Mixture",
    "Sensor",
    "Tilt",
    "as_belief",
    "forecast",
    "gpb1",
    "gpb2",
    "imm",
    "merge",
    "prune",
    "reweight",
    "smallest_alpha",
    "tilt",
]
