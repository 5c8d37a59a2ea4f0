"""Linear motion models for one axis of a tissue point, and the estimator of their two frequencies.

The state is a position, a fast and a slow decaying velocity, and a phasor per harmonic of breathing and heartbeat.
Its unit is the measurement noise, so the same models serve pixels and metres, and any camera's noise level.
"""

import numpy as np

from stir_tracking.frames import Array

VELOCITY_TIME_CONSTANTS = np.array([0.1, 1.5])  # seconds
PHASOR_TIME_CONSTANT = 100.0  # seconds
INITIAL_PHASOR_VARIANCE = 1000.0
HARMONICS = np.array([[1, 0], [2, 0], [0, 1], [0, 2]])  # multiples of the breathing and the heartbeat frequency
STATE_SIZE = 3 + 2 * len(HARMONICS)
_COSINE_INDICES = np.arange(3, STATE_SIZE, 2)
_SINE_INDICES = np.arange(4, STATE_SIZE, 2)

# A row per model: the process noise of the position, the fast and the slow velocity, breathing and heartbeat.
_COMPONENT_NOISE = np.array(
    [
        [1e-4, 0, 0, 0, 0],
        [3, 0, 0, 0, 0],
        [1e3, 0, 0, 0, 0],
        [1, 0, 1e2, 0, 0],
        [1, 0, 3e3, 0, 0],
        [1, 0, 1e5, 0, 0],
        [1, 1e4, 1e2, 0, 0],
        [1, 1e5, 1e3, 0, 0],
        [1, 1e6, 1e4, 0, 0],
        [1e-3, 0, 0, 0.01, 0],
        [0.1, 0, 1, 1, 0],
        [0.01, 0, 0, 0.1, 0.03],
        [1, 0, 1e2, 3, 1],
        [1, 3e3, 3e3, 30, 10],
        [1, 1e5, 1e4, 100, 100],
    ]
)
MODEL_COUNT = len(_COMPONENT_NOISE)
_HARMONIC_GAINS = np.where(HARMONICS.max(1) > 1, 0.1, 1.0)
_HARMONIC_NOISE = _COMPONENT_NOISE[:, 3:] @ (HARMONICS > 0).T * _HARMONIC_GAINS
PROCESS_NOISE = np.column_stack([_COMPONENT_NOISE[:, :3], np.repeat(_HARMONIC_NOISE, 2, 1)])
"""(MODEL_COUNT, STATE_SIZE), variance per second."""
INITIAL_VARIANCES = np.column_stack(
    [
        np.ones(MODEL_COUNT),
        PROCESS_NOISE[:, 1:3] * VELOCITY_TIME_CONSTANTS / 2,
        INITIAL_PHASOR_VARIANCE * np.repeat(_HARMONIC_GAINS**2, 2) * PROCESS_NOISE[:, 3:] ** 0.25,
    ]
)
MODEL_PRIOR = np.r_[MODEL_COUNT, np.ones(MODEL_COUNT - 1)] / (2 * MODEL_COUNT - 1)
"""The first model, stationary tissue, has half of the prior probability."""

FREQUENCY_GRID = np.geomspace(0.1, 3.2, 300)  # Hz
BAND_MASKS = (FREQUENCY_GRID < 0.65, FREQUENCY_GRID >= 0.65)  # breathing, heartbeat
DEFAULT_FREQUENCIES = (0.25, 1.2)  # Hz
SPECTRUM_TIME_CONSTANTS = np.clip(2.5 / FREQUENCY_GRID, 3.0, 10.0)  # seconds
CHANNEL_COUNT = 8  # signals that the points are summed into; in a single signal, opposite motions would cancel
MIN_OBSERVATION_TIME = 1.2  # seconds


def compute_transition(durations: Array, frequencies: Array) -> Array:
    """Return (..., STATE_SIZE, STATE_SIZE) for `durations` in seconds. The position integrates all other states."""
    durations = np.asarray(durations, float)[..., None]
    matrix = np.zeros((*durations.shape[:-1], STATE_SIZE, STATE_SIZE))
    decay = np.exp(-durations / VELOCITY_TIME_CONSTANTS)
    rotation = np.exp(durations * (2j * np.pi * HARMONICS @ frequencies - 1 / PHASOR_TIME_CONSTANT))
    matrix[..., 0, 0] = 1
    matrix[..., 0, 1:3] = VELOCITY_TIME_CONSTANTS * (1 - decay)
    matrix[..., 0, _COSINE_INDICES] = rotation.real - 1
    matrix[..., 0, _SINE_INDICES] = -rotation.imag
    matrix[..., [1, 2], [1, 2]] = decay
    matrix[..., _COSINE_INDICES, _COSINE_INDICES] = rotation.real
    matrix[..., _COSINE_INDICES, _SINE_INDICES] = -rotation.imag
    matrix[..., _SINE_INDICES, _COSINE_INDICES] = rotation.imag
    matrix[..., _SINE_INDICES, _SINE_INDICES] = rotation.real
    return matrix


def integrate_unit_noise(durations: Array | float, frequencies: Array) -> Array:
    """Return, per state, the covariance that unit process noise accumulates: (..., state, STATE_SIZE, STATE_SIZE)."""
    durations = np.asarray(durations)[..., None]
    quadrature_nodes = np.array([0.5 - 12**-0.5, 0.5 + 12**-0.5])  # two-point Gauss-Legendre
    responses = compute_transition(durations * quadrature_nodes, frequencies)
    return np.einsum("...tis,...tjs->...sij", responses, responses * durations[..., None, None] / 2)


class FrequencyEstimator:
    """Finds the breathing and heartbeat frequencies of all points in a running least-squares velocity spectrum.

    It always reports the two peaks. The filter bank's model weights decide whether they are significant.
    """

    def __init__(self, axis_count: int) -> None:
        self._spectra = np.zeros((CHANNEL_COUNT, axis_count, len(FREQUENCY_GRID)), np.complex64)
        self._observation_times = np.zeros(len(FREQUENCY_GRID))
        self._overlap = np.zeros(len(FREQUENCY_GRID), complex)
        self.frequencies = np.array(DEFAULT_FREQUENCIES)

    def update(self, displacements: Array, elapsed: float) -> None:
        """`displacements` (points, axes) are since the last update, and zero where unknown."""
        decay = np.exp(-elapsed / SPECTRUM_TIME_CONSTANTS)
        rotation = np.exp(2j * np.pi * FREQUENCY_GRID * elapsed)
        has_signal = displacements.any()
        padded = np.pad(displacements, ((0, -len(displacements) % CHANNEL_COUNT), (0, 0)))
        channels = padded.reshape(-1, CHANNEL_COUNT, displacements.shape[1]).sum(0)
        self._spectra *= (decay * rotation).astype(np.complex64)
        self._spectra += channels[..., None].astype(np.float32)
        # Sine and cosine are not orthogonal over a short window. Correcting for that finds a frequency in one period.
        observed_time = elapsed if has_signal else 0.0
        self._observation_times = decay * self._observation_times + observed_time
        self._overlap = decay * rotation**2 * self._overlap + observed_time
        if has_signal and self._observation_times[0] > MIN_OBSERVATION_TIME:
            spectra = self._spectra.reshape(-1, len(FREQUENCY_GRID))
            explained = self._observation_times * np.einsum("sf,sf->f", spectra, spectra.conj()).real
            explained -= (self._overlap.conj() * np.einsum("sf,sf->f", spectra, spectra)).real
            determinant = 1.0001 * self._observation_times**2 - abs(self._overlap) ** 2
            power = explained / determinant / self._observation_times
            self.frequencies = np.array([FREQUENCY_GRID[band][power[band].argmax()] for band in BAND_MASKS])
