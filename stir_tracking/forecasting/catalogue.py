"""Forecasters by name. Learned ones are imported on demand, so that the predictor needs no torch."""

from pathlib import Path

from stir_tracking.errors import StirError
from stir_tracking.forecasting.forecasters import ConstantVelocityForecaster, CopyForecaster, Forecaster, HoldForecaster

ANALYTIC_FORECASTERS = {"hold": HoldForecaster, "copy": CopyForecaster, "constant_velocity": ConstantVelocityForecaster}
FORECASTER_NAMES = ("default", *ANALYTIC_FORECASTERS, "warp", "sparse_warp")


def make_forecaster(name: str) -> Forecaster:
    """Return the forecaster `name`: one of FORECASTER_NAMES, or the path of a file from `stir train`."""
    if name in ANALYTIC_FORECASTERS:
        return ANALYTIC_FORECASTERS[name]()
    if name not in FORECASTER_NAMES and not Path(name).is_file():
        names = ", ".join(FORECASTER_NAMES)
        raise StirError(f"there is no forecaster {name!r}: choose {names} or a file from stir train")
    from stir_tracking.forecasting.mixers import HistoryMixer, HistoryMixerV1, MixerForecaster, PathMixer
    from stir_tracking.utils.checkpoints import open_checkpoint

    bundled_paths = {
        "default": HistoryMixer.bundled_weights_path,
        "warp": PathMixer.bundled_weights_path,
        "sparse_warp": PathMixer.bundled_weights_path,
    }
    with open_checkpoint(bundled_paths.get(name, Path(name)), "a forecaster") as checkpoint:
        for mixer_class in (HistoryMixer, HistoryMixerV1):
            if checkpoint["format"] == mixer_class.file_format:
                return MixerForecaster(mixer_class.from_checkpoint(checkpoint))
        if checkpoint["format"] == PathMixer.file_format:
            from stir_tracking.forecasting.warp import WarpForecaster

            return WarpForecaster(PathMixer.from_checkpoint(checkpoint), is_dense=name != "sparse_warp")
        from stir_tracking.forecasting.world_models.trained import FILE_FORMAT, WorldModelForecaster

        if checkpoint["format"] != FILE_FORMAT:
            raise ValueError(f"unknown format {checkpoint['format']!r}")  # reported as an invalid file
        return WorldModelForecaster(checkpoint)
