"""Trains SurgWMBench's four baselines at their small size, and scores them against `warp`, `copy` and a tracker."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import torch

from stir_tracking.forecasting.catalogue import make_forecaster
from stir_tracking.forecasting.world_models.sizes import WORLD_MODELS
from stir_tracking.forecasting.world_models.trained import build_world_model, save_world_model
from stir_tracking.sources.synthetic import SyntheticScene


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "stir_tracking", *map(str, arguments)], check=True)


def time_warp():
    scene = SyntheticScene((1920, 1080), seed=9)
    warp = make_forecaster("warp")
    images = [scene.render(0, 1 + 0.04 * index) for index in range(17)]
    durations = []
    for _ in range(4):
        start_time = time.perf_counter()
        warp.forecast(scene.queries(5), 15, scene.size, images)
        durations.append(f"{time.perf_counter() - start_time:.2f}")
    print("warp renders 15 frames of 1920x1080, from 17, in", *durations, "s (target: under 1)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="From stir convert --to surgwmbench. Without it: time warp.")
    parser.add_argument("--untrained", action="store_true", help="Also score each model before training.")
    parser.add_argument("--out", type=Path, default=Path("out/world_models"))
    options = parser.parse_args()
    if not options.data:
        return time_warp()
    forecasters = ["warp", "sparse_warp", "default", "copy"]
    for name, spec in WORLD_MODELS.items():
        path = options.out / f"{name}.pt"
        if not path.exists():
            start_time = time.perf_counter()
            run_command("train", name, options.data, "--out", options.out)
            print(f"{name} trained in {time.perf_counter() - start_time:.0f} s", flush=True)
        forecasters.append(path)
        if options.untrained:
            torch.manual_seed(0)
            untrained_path = options.out / f"{name}-untrained.pt"
            save_world_model(untrained_path, name, build_world_model(name, spec.small, is_joint=True))
            forecasters.append(untrained_path)
    flags = [f"--forecaster={forecaster}" for forecaster in forecasters]
    run_command("evaluate", options.data, "--tracker=tether", *flags, "--out", options.out)


if __name__ == "__main__":
    main()
