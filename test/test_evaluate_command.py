"""`stir evaluate`, `stir score` and `stir demo`, on small datasets in each layout."""

import json
import re
import shutil
from types import SimpleNamespace

import cv2
import pytest
from helpers import assert_cli_error, read_json, run_cli
from layouts import write_labelled_clip, write_stir, write_stir_2026

from stir_tracking.cli import demo
from stir_tracking.evaluation.report import published
from stir_tracking.outputs.bag_writer import open_bag_writer
from stir_tracking.sources.synthetic import SyntheticScene

METRICS = ("delta_avg_2d", "delta_avg_3d", "endpoint_error_2d", "endpoint_error_3d")


def run_evaluate(root, output_directory, *flags):
    """Return the content of results.json."""
    result = run_cli("evaluate", root, "--out", output_directory, *flags)
    assert result.status == 0, result.err
    return read_json(output_directory / "results.json")


def get_metrics(results, name="tether"):
    return [results["trackers"][name][metric] for metric in METRICS]


def run_score(predictions_path, labels_path, output_directory):
    """Return the metrics by tracker name."""
    assert run_cli("score", predictions_path, labels_path, "--out", output_directory).status == 0
    return read_json(output_directory / "results.json")["trackers"]


@pytest.fixture(scope="module")
def stir_run(stir_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("stir_run")
    return SimpleNamespace(directory=directory, results=run_evaluate(stir_root, directory, "--in-vivo", "1"))


def test_tether_outperforms_the_control_on_stir(stir_run):
    tether = stir_run.results["trackers"]["tether"]
    assert tether["delta_avg_2d"] == 100
    assert tether["delta_avg_3d"] == 100
    assert tether["endpoint_error_2d"] < 1.5
    assert stir_run.results["trackers"]["control"]["delta_avg_2d"] < 50
    assert stir_run.results["accuracy_gate"] == {"tether": True, "control": False}


def test_latency_is_measured_per_tracker(stir_run):
    trackers = stir_run.results["trackers"]
    assert trackers["tether"]["latency_ms"]["p95"] > trackers["control"]["latency_ms"]["p95"] > 0


def test_clips_are_grouped_by_length_and_tissue(stir_run):
    clip_counts = {name: group["clips"] for name, group in stir_run.results["groups"].items()}
    assert clip_counts == {"short": 2, "in vivo": 1, "ex vivo": 1}


def test_two_clips_give_no_confidence_interval(stir_run):
    assert stir_run.results["intervals"]["trackers"] == {"tether": {}, "control": {}}
    assert "too few for intervals" in (stir_run.directory / "report.html").read_text()


@pytest.mark.parametrize(("stem", "space"), [("positions_alltether", "2d"), ("positions3d_alltether", "3d")])
def test_prediction_files_reproduce_the_scores(stem, space, stir_run, stir_root, tmp_path):
    path = stir_run.directory / f"{stem}.json"
    assert set(read_json(path)) == {str(stir_root / name / "left" / "seq00") for name in ("01", "02")}
    trackers = run_score(path, stir_root, tmp_path)
    expected = stir_run.results["trackers"]
    metric = f"endpoint_error_{space}"
    assert trackers[stem][metric] == pytest.approx(expected["tether"][metric])
    assert trackers["control"][metric] == pytest.approx(expected["control"][metric])


@pytest.fixture(scope="module")
def short_run(tmp_path_factory):
    """An evaluation of two STIR clips of three frames each."""
    directory = tmp_path_factory.mktemp("short_run")
    root = directory / "stir data é"
    write_stir(root, "01", 3, frame_count=3)
    write_stir(root, "02", 4, frame_count=3)
    return SimpleNamespace(root=root, results=run_evaluate(root, directory / "out"))


@pytest.mark.parametrize("flags", [("--to", "mcap"), ("--to", "sqlite3", "--png")])
def test_converted_bags_score_as_their_directories(flags, short_run, tmp_path):
    assert run_cli("convert", short_run.root, "--out", tmp_path / "bags", *flags).status == 0
    results = run_evaluate(tmp_path / "bags", tmp_path / "out")
    assert list(results["clips"]) == list(short_run.results["clips"])
    for name in ("tether", "control"):
        assert get_metrics(results, name) == pytest.approx(get_metrics(short_run.results, name), abs=1e-9)


def test_convert_does_not_overwrite_bags(short_run, tmp_path):
    assert run_cli("convert", short_run.root, "--out", tmp_path).status == 0
    assert_cli_error(run_cli("convert", short_run.root, "--out", tmp_path), "already exists")


def test_process_pool_gives_the_same_scores_and_reports_shared_hardware(short_run, tmp_path):
    results = run_evaluate(short_run.root, tmp_path, "--jobs", "2")
    assert get_metrics(results) == pytest.approx(get_metrics(short_run.results), abs=0.05)
    assert results["settings"]["shared"]
    assert "shared the hardware" in (tmp_path / "report.html").read_text()


def test_dask_cluster_gives_the_same_scores(short_run, tmp_path):
    distributed = pytest.importorskip("distributed")
    with distributed.LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        results = run_evaluate(short_run.root, tmp_path, "--cluster", cluster.scheduler_address)
    assert get_metrics(results) == pytest.approx(get_metrics(short_run.results), abs=0.05)


def test_cache_is_reused_until_settings_or_data_change(stir_root, tmp_path):
    """A measured latency repeats exactly only if it comes from the cache."""
    root = shutil.copytree(stir_root / "01", tmp_path / "01")

    def measure_latency(*flags):
        results = run_evaluate(root, tmp_path / "out", "--tracker", "control", *flags)
        return results["trackers"]["control"]["latency_ms"]

    cached_latency = measure_latency()
    assert measure_latency() == cached_latency
    assert measure_latency("--skip", "1", "--skip", "13") == cached_latency
    assert measure_latency("--width", "320") != cached_latency
    next(root.rglob("*.mp4")).touch()
    assert measure_latency() != cached_latency


def test_corrupt_clip_is_reported_and_counts_as_missed(short_run, tmp_path):
    root = shutil.copytree(short_run.root, tmp_path / "data")
    video = next(root.glob("01/right/*/frames/*.mp4"))
    video.write_bytes(video.read_bytes()[:999])
    result = run_cli("evaluate", root, "--out", tmp_path)
    results = read_json(tmp_path / "results.json")
    assert result.status == 0
    assert "01/left/seq00" in result.err
    assert results["trackers"]["tether"]["delta_avg_2d"] == 50
    assert results["trackers"]["tether"]["missing_2d"] == 4
    assert [failure["clip"] for failure in results["failures"]] == ["01/left/seq00"]


@pytest.fixture(scope="module")
def strided_trackers(stir_root, tmp_path_factory):
    flags = ["--skip", "1", "--skip", "4", "--segments"]
    return run_evaluate(stir_root / "01", tmp_path_factory.mktemp("strided"), *flags)["trackers"]


def test_each_skip_value_is_a_separate_method(strided_trackers):
    assert list(strided_trackers) == ["tether", "tether@skip4", "control"]


def test_skip_never_omits_the_last_frame(strided_trackers):
    assert strided_trackers["tether@skip4"]["delta_avg_2d"] == 100


def test_segments_are_scored_by_chamfer_distance_and_iou(strided_trackers):
    assert strided_trackers["tether"]["chamfer_2d"] < 2
    assert strided_trackers["tether"]["iou"] > 60
    assert strided_trackers["control"]["chamfer_2d"] > 20
    assert strided_trackers["control"]["iou"] == 0


def test_regenerated_masks_give_the_same_labels(tmp_path):
    root = tmp_path / "lab"
    write_stir(root, "7", 3, frame_count=2)
    expected = run_evaluate(root, tmp_path / "out", "--tracker", "control")
    for directory in root.glob("7/*/seq00/segmentation"):
        (directory / "icgendseg.png").unlink()
    assert "stir masks" in run_cli("evaluate", root, "--out", tmp_path / "none").err
    assert run_cli("masks", root).out == "Wrote 2 masks\n"
    results = run_evaluate(root, tmp_path / "out", "--tracker", "control")
    assert get_metrics(results, "control") == get_metrics(expected, "control")


@pytest.fixture(scope="module")
def run_2026(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run_2026")
    write_stir_2026(directory / "data" / "seq1", 3)
    metrics = run_evaluate(directory / "data", directory / "out")["trackers"]["tether"]
    paths = {mode: directory / "out" / "results" / mode / "tether" / "preds.json" for mode in ("mono", "stereo")}
    return SimpleNamespace(root=directory / "data", metrics=metrics, prediction_paths=paths)


@pytest.mark.parametrize("metric", ["accuracy", "jaccard", "occlusion_accuracy", "jaccard_3d"])
def test_2026_layout_is_scored(metric, run_2026):
    assert run_2026.metrics[metric] > 95


@pytest.mark.parametrize(("mode", "metric"), [("mono", "jaccard"), ("stereo", "jaccard_3d")])
def test_2026_prediction_files_reproduce_the_scores(mode, metric, run_2026, tmp_path):
    path = run_2026.prediction_paths[mode]
    predictions = read_json(path)["seq1"]
    assert len(predictions) == 14
    assert set(predictions["13"]) == {"coords", "visibilities", "latency_ms"}
    assert run_score(path, run_2026.root, tmp_path)["preds"][metric] == run_2026.metrics[metric]


def test_omitted_2026_frame_counts_as_missed(run_2026, tmp_path):
    predictions = read_json(run_2026.prediction_paths["stereo"])
    del predictions["seq1"]["13"]
    (tmp_path / "preds.json").write_text(json.dumps(predictions))
    assert run_score(tmp_path / "preds.json", run_2026.root, tmp_path)["preds"]["accuracy_3d"] == 50


@pytest.fixture(scope="module")
def labelled_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labelled_run")
    clip_directory = directory / "data" / "<img src=x onerror=alert(1)>$_$"
    write_labelled_clip(clip_directory, 3, frame_count=4)
    (clip_directory / "labels.json").write_text('{"0": [[100, 100], [200, 200]], "3": [[103, 100], null]}')
    results = run_evaluate(directory / "data", directory / "out")
    return SimpleNamespace(results=results, report=(directory / "out" / "report.html").read_text())


def test_labelled_clip_errors_are_scaled_to_1280_pixels(labelled_run):
    metrics = labelled_run.results["trackers"]["control"]
    assert [metrics[name] for name in ("accuracy", "jaccard", "occlusion_accuracy")] == [60, 30, 50]


def test_report_escapes_clip_names(labelled_run):
    assert "<img src=x" not in labelled_run.report
    assert "&lt;img src=x" in labelled_run.report


def test_report_embeds_its_images(labelled_run):
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]*)', labelled_run.report))


def test_unlabelled_bag_reports_latency_and_measured_fraction(tmp_path):
    with open_bag_writer(tmp_path / "bag", "mcap") as bag:
        for index, frame in enumerate(SyntheticScene((320, 256), seed=4, instrument=False).frames(16)):
            image = frame.left if index < 12 else 0 * frame.left
            bag.write_image("/camera/image_raw", image, 5 + frame.stamp)
    metrics = run_evaluate(tmp_path / "bag", tmp_path / "out")["trackers"]["tether"]
    assert metrics["measured"] == 75
    assert metrics["dropped"] == 0
    assert metrics["latency_ms"]["p95"] > 0


def test_published_results_are_selected_by_clip_and_point_count():
    assert published.find_by_counts(32, 234) is published.STIR_2025
    assert published.find_by_counts(31, 234) is None


def test_report_omits_published_results_of_other_datasets(stir_run):
    assert "(published)" not in (stir_run.directory / "report.html").read_text()


def test_report_lists_published_results_of_its_dataset(short_run, tmp_path, monkeypatch):
    def find_results(clip_count, point_count):
        return published.STIR_2025 if (clip_count, point_count) == (2, 8) else None

    monkeypatch.setattr(published, published.find_by_counts.__name__, find_results)
    run_evaluate(short_run.root, tmp_path, "--tracker", "control")
    assert "MFT (published)</td><td>83.50" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("name", "fragment"), [(".", "no clips"), ("nowhere", "does not exist")])
def test_invalid_root_is_rejected(name, fragment, tmp_path):
    assert_cli_error(run_cli("evaluate", tmp_path / name, "--out", tmp_path / "out"), fragment)


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [(["--tracker", "best"], "tether"), (["--forecaster", "hold"], "SurgWMBench"), (["--jobs", "0"], "--jobs")],
)
def test_invalid_flag_is_rejected(flags, fragment, stir_root, tmp_path):
    assert_cli_error(run_cli("evaluate", stir_root, "--out", tmp_path, *flags), fragment)


@pytest.fixture
def score_predictions(tmp_path):
    """Return a function that runs `stir score` against the end labels of two clips."""
    (tmp_path / "start.json").write_text(json.dumps({f"b/{index}/left/seq0": [[0, 9], [500, 9]] for index in (1, 2)}))
    (tmp_path / "end.json").write_text(json.dumps({f"a/{index}/left/seq0": [[0, 0], [500, 0]] for index in (1, 2)}))

    def run_command(predictions, *flags):
        (tmp_path / "custom.json").write_text(json.dumps(predictions))
        return run_cli("score", tmp_path / "custom.json", tmp_path / "end.json", "--out", tmp_path, *flags)

    return run_command


def test_score_counts_omitted_points_as_missed(score_predictions, tmp_path):
    predictions = {"C:\\x\\1\\left\\seq0": [[0, 0]], "9/left/seq0": [[0, 0]]}
    result = score_predictions(predictions, "--queries", tmp_path / "start.json")
    trackers = read_json(tmp_path / "results.json")["trackers"]
    assert trackers["custom"]["delta_avg_2d"] == 25
    assert trackers["control"]["delta_avg_2d"] == 60
    for index in (1, 2, 9):
        assert f"{index}/left/seq0" in result.err


def test_score_counts_an_omitted_clip_as_missed(score_predictions, tmp_path):
    score_predictions({"1/left/seq0": [[0, 0], [500, 0]]})
    assert read_json(tmp_path / "results.json")["trackers"]["custom"]["delta_avg_2d"] == 50


@pytest.mark.parametrize(
    ("predictions", "fragment"),
    [({"1/left/seq0": [[0, 0, 1]]}, "2D"), ({"7/left/seq0": [[0, 0]]}, "no clip"), ([[0, 0]], "must map")],
)
def test_score_rejects_invalid_predictions(predictions, fragment, score_predictions):
    assert_cli_error(score_predictions(predictions), fragment)


@pytest.fixture(scope="module")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(demo, "SIZE", (640, 512))  # rendering dominates the run time
        result = run_cli("demo", "--out", directory)
    assert result.err == ""
    assert result.status == 0
    assert "tether" in result.out
    return directory


def test_demo_tracks_its_scene(demo_directory):
    trackers = read_json(demo_directory / "results.json")["trackers"]
    assert trackers["tether"]["jaccard"] > 95
    assert trackers["tether"]["jaccard_3d"] > 95
    assert trackers["control"]["jaccard"] < 10


def test_demo_writes_an_overlay_and_a_report(demo_directory):
    assert cv2.VideoCapture(str(demo_directory / "overlay.mp4")).get(cv2.CAP_PROP_FRAME_COUNT) == 200
    for heading in ("by threshold", "against latency", "Worst clips"):
        assert heading in (demo_directory / "report.html").read_text()
