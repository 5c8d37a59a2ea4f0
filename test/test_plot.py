"""`stir plot`: the figures, the video and the PLY files agree with the tables, and the run's files are preserved."""

import re
import shlex
from pathlib import Path

import av
import matplotlib
import numpy as np
import pytest
import trimesh
from helpers import assert_cli_error, read_csv, run_cli, write_images
from synthetic_runs import DEPTH, GREY, add_input_images, capture_figures, rewrite_tables, write_run

from stir_tracking.outputs.overlay import STATE_COLOURS
from stir_tracking.outputs.plots import plot_run
from stir_tracking.outputs.plots.quantities import MEASURED_CODE, PREDICTED_CODE, Quantity, Series
from stir_tracking.outputs.plots.run_data import TimeAxis
from stir_tracking.outputs.plots.style import save_figure
from stir_tracking.outputs.plots.time_series import MAX_BINS, plot_time_series

RELEASE = Path(__file__).with_name("released") / "ba19887"
REGION_NAME = "_$\\frac{1}{$ жир"


@pytest.fixture
def figures():
    with capture_figures() as captured:
        yield captured


@pytest.fixture(scope="module")
def plotted_run(tmp_path_factory):
    """The output directory and the figures of a complete plot, with real files."""
    run = write_run(tmp_path_factory.mktemp("plot é") / "run", region_names=[REGION_NAME])
    add_input_images(run)
    saved_figures = {}

    def record_figure(figure, directory, name):
        saved_figures[name] = figure
        save_figure(figure, directory, name)

    with pytest.MonkeyPatch.context() as patch, matplotlib.rc_context({"text.usetex": True}):  # a user's own setting
        patch.setattr("stir_tracking.outputs.plots.plotting.save_figure", record_figure)
        result = run_cli("plot", run, "--video")
    assert (result.status, result.err) == (0, "")
    return run / "plots", saved_figures


@pytest.fixture(scope="module")
def plot_directory(plotted_run):
    return plotted_run[0]


@pytest.fixture(scope="module")
def saved_figures(plotted_run):
    return plotted_run[1]


@pytest.fixture(scope="module")
def video_images(plot_directory):
    return read_video(plot_directory)


@pytest.fixture(scope="module")
def gap_figure(tmp_path_factory):
    """The displacement of point 1, in a run without the frames 15 to 29."""
    run = write_run(tmp_path_factory.mktemp("gap") / "run", frames=[*range(15), *range(30, 35)])
    with capture_figures() as captured:
        assert run_cli("plot", run, "--only", "1").status == 0
    return captured["displacement"]


@pytest.fixture(scope="module")
def long_run_axes():
    """The panel and the strip for 100,000 frames, of which only frame 50,001 is predicted."""
    times = np.arange(100_000) / 25
    states = np.full(len(times), MEASURED_CODE, np.uint8)
    states[50_001] = PREDICTED_CODE
    series = Series("a", slice(0, len(times)), states, np.sin(times)[:, None], np.full((len(times), 1), 0.1))
    return plot_time_series(Quantity(("x",), "points", [series], (-9,)), TimeAxis(None, times, times, "t", True)).axes


def get_legend_labels(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def get_band_limits(figure, time):
    vertices = np.vstack([path.vertices for path in figure.axes[0].collections[0].get_paths()])
    values = vertices[np.isclose(vertices[:, 0], time), 1]
    return values.min(), values.max()


def get_spans(strip):
    """Return each bar's start and end."""
    bars = [path.get_extents() for collection in strip.collections for path in collection.get_paths()]
    return sorted((round(bar.x0, 3), round(bar.x1, 3)) for bar in bars)


def get_drawn_frames(line):
    return np.round(25 * line.get_xdata()[np.isfinite(line.get_ydata())]).tolist()


def read_video(directory):
    with av.open(str(directory / "overlay_redrawn.mp4")) as video:
        return [frame.to_ndarray(format="rgb24").astype(int) for frame in video.decode()]


def read_ply_vertices(path):
    return trimesh.load(path, process=False).metadata["_ply_raw"]["vertex"]["data"]


def list_png_names(directory, pattern="*.png"):
    return sorted(path.name for path in directory.glob(pattern))


@pytest.mark.parametrize("name", ["displacement", "depth", "distance", "area", "strain", "paths", "overlay"])
def test_figure_is_a_print_resolution_png_and_a_pdf_with_truetype_fonts(name, plot_directory):
    image = matplotlib.image.imread(plot_directory / f"{name}.png")
    assert image.shape[1] > 1400
    assert image.std() > 0.05
    content = (plot_directory / f"{name}.pdf").read_bytes()
    assert b"/CIDFontType2" in content
    assert b"/Type3" not in content


@pytest.mark.parametrize(
    ("name", "label", "last_values"),
    [
        ("displacement", "Displacement (mm)", pytest.approx([4])),
        ("depth", "Depth (mm)", pytest.approx([60])),
        ("distance", "Distance (mm)", pytest.approx([48, 20], abs=0.01)),
        ("area", "Surface area (mm²)", pytest.approx([576, 20], rel=0.005)),
        ("strain", "Major strain of\nthe surface (%)", pytest.approx([20, 0], abs=0.1)),
    ],
)
def test_curves_have_the_values_of_the_tables_in_the_labelled_unit(name, label, last_values, saved_figures):
    panels = [axes for axes in saved_figures[name].axes if axes.lines]
    assert panels[0].get_ylabel() == label
    assert [panel.lines[0].get_ydata()[-1] for panel in panels] == last_values


def test_band_spans_two_standard_deviations(saved_figures):
    assert get_band_limits(saved_figures["depth"], 0.8) == pytest.approx((59.4, 60.6))


def test_displacement_band_includes_the_uncertainty_of_the_origin(saved_figures):
    assert get_band_limits(saved_figures["displacement"], 0.8) == pytest.approx((3.717, 4.283), abs=1e-3)


def test_legend_shows_a_name_as_plain_text(saved_figures):
    assert REGION_NAME in get_legend_labels(saved_figures["area"])


def test_path_is_in_millimetres(saved_figures):
    x, _, _ = saved_figures["paths"].axes[0].lines[0].get_data_3d()
    assert x[[0, -1]] == pytest.approx([-20, -24])


def test_measured_samples_are_solid_and_predicted_samples_are_dotted(gap_figure):
    solid, dotted = gap_figure.axes[0].lines
    assert get_drawn_frames(solid) == [0, 1, 2, 3, 4, 12, 13, 14, 30, 31, 32, 33, 34]
    assert get_drawn_frames(dotted) == [4, 5, 6, 7, 8]


def test_line_does_not_cross_missing_frames(gap_figure):
    assert np.isnan(gap_figure.axes[0].lines[0].get_ydata()[15])


def test_strip_has_a_span_for_each_state_and_gap(gap_figure):
    expected = [(0, 0.18), (0.18, 0.34), (0.34, 0.46), (0.46, 0.58), (0.58, 1.18), (1.18, 1.36)]
    assert get_spans(gap_figure.axes[1]) == expected


def test_legend_lists_the_selected_point_and_its_spans(gap_figure):
    assert get_legend_labels(gap_figure)[0] == "point 1"
    assert "predicted span" in get_legend_labels(gap_figure)


def test_time_range_crops_the_outputs_and_keeps_the_origin_of_values(tmp_path, figures):
    run = write_run(tmp_path / "run", region_names=["patch"], frames=[0, *range(11, 17)])
    add_input_images(run, 17)
    assert run_cli("plot", run, "--start", 0.48, "--end", 0.6, "--video").err == ""
    (panel,) = figures["displacement"].axes  # every sample is measured, so there is no strip
    assert panel.get_xlim() == (0.48, 0.6)
    assert panel.lines[0].get_ydata() == pytest.approx([2.4, 2.6, 2.8, 3])
    assert figures["overlay"].axes[0].get_title("left") == "Frame 15, 0.60 s"
    assert len(read_video(run / "plots")) == 4


@pytest.mark.parametrize(("has_3d", "flags"), [(False, []), (True, ["--in-image"])])
def test_image_measurements_are_in_pixels_and_labelled_as_such(has_3d, flags, tmp_path, figures):
    run = write_run(tmp_path / "run", region_names=["patch"], frames=[0, 20], has_3d=has_3d)
    assert run_cli("plot", run, *flags).status == 0
    assert set(figures) == {"displacement", "distance", "area", "strain", "paths"}
    assert any(run.rglob("*.ply")) == has_3d
    for name, expected in (("displacement", 20), ("distance", 240), ("area", 14400), ("strain", 20)):
        assert figures[name].axes[0].lines[0].get_ydata()[-1] == pytest.approx(expected, rel=0.005)
        assert "image" in figures[name].axes[0].get_ylabel().lower()


def test_point_without_3d_appears_in_an_additional_image_figure(tmp_path, figures):
    run = write_run(tmp_path / "run")
    rewrite_tables(
        run, edit_rows=lambda rows: [[*row[:9], "lost", *row[10:]] if row[2] == "1" else row for row in rows]
    )
    assert run_cli("plot", run).status == 0
    assert figures["displacement_image"].axes[0].lines[1].get_ydata()[-1] == pytest.approx(20)
    assert not np.isfinite(figures["displacement"].axes[0].lines[1].get_ydata()).any()


def test_many_points_are_aggregated_into_percentiles(tmp_path, figures):
    points = np.column_stack([np.linspace(160, 260, 1000), np.full(1000, 50)])
    assert run_cli("plot", write_run(tmp_path / "run", points, frames=range(5))).status == 0
    assert figures["displacement"].axes[0].lines[-1].get_ydata()[-1] == pytest.approx(0.4, abs=1e-3)
    assert get_band_limits(figures["displacement"], 0.16) == pytest.approx((0.04, 0.76), abs=1e-3)
    assert get_legend_labels(figures["displacement"])[0] == "50 of 1,000 points"
    assert get_legend_labels(figures["paths"])[0] == "50 of 1,000 points"


def test_long_run_shows_a_single_unmeasured_frame(long_run_axes):
    _, (start, end), _ = get_spans(long_run_axes[1])
    assert start < 50_001 / 25 < end
    assert end - start < 3


def test_long_run_has_a_bounded_number_of_band_vertices(long_run_axes):
    assert len(long_run_axes[0].collections[0].get_paths()[0].vertices) < 2.1 * MAX_BINS


def test_video_has_every_frame_at_an_even_size(video_images):
    assert np.shape(video_images) == (21, 242, 322, 3)


def test_video_shows_a_point_and_its_trail(video_images):
    assert abs(video_images[20][200, 280] - STATE_COLOURS["measured"]).max() < 40
    assert video_images[20][200, 266, 1] > GREY + 40
    assert video_images[0][200, 268, 1] < GREY + 40


def test_video_shows_the_moving_outline(video_images):
    assert abs(video_images[0][120, 232] - GREY).max() < 10
    assert video_images[20][120, 232].min() > 190


def test_video_shows_zero_strain_as_grey_and_stretch_as_purple(video_images):
    assert np.ptp(video_images[0][120, 160]) < 10
    _, green, blue = video_images[20][120, 160]
    assert blue > green + 30


def test_points_ply_has_the_positions_of_one_frame(plot_directory):
    cloud = trimesh.load(plot_directory / "points.ply", process=False)
    assert cloud.vertices == pytest.approx(np.array([[-0.024, 0.016, DEPTH], [0.024, 0.016, DEPTH]]))


def test_paths_ply_has_only_measured_positions(plot_directory):
    vertices = read_ply_vertices(plot_directory / "paths.ply")
    assert vertices["frame"][vertices["id"] == 1].tolist() == [*range(5), *range(12, 21)]


def test_surface_ply_faces_the_camera_and_has_the_regions_area_and_strain(plot_directory):
    (path,) = plot_directory.glob("surface_*жир.ply")
    surface = trimesh.load(path, process=False)
    assert (surface.face_normals[:, 2] < -0.99).all()
    assert surface.area == pytest.approx(576e-6, rel=0.005)
    assert read_ply_vertices(path)["strain_major"] == pytest.approx(0.2, abs=0.005)


def test_hidden_tissue_has_no_strain_map_and_is_flagged_in_the_surface(tmp_path, figures):
    run = write_run(tmp_path / "run", region_names=["patch"], frames=[0, 10], hidden_width=135)
    add_input_images(run, 11)
    assert run_cli("plot", run, "--only", "patch").err == ""
    image = figures["overlay"].axes[0].images[0].get_array()[::4, ::4].astype(int)
    assert (image[120, 112] == GREY).all()
    assert image[120, 190, 2] > image[120, 190, 1] + 30
    path = run / "plots" / "surface_patch.ply"
    vertices = read_ply_vertices(path)
    assert not vertices["measured"][vertices["x"] < -0.009].any()
    assert vertices["measured"][vertices["x"] > 0].all()
    assert trimesh.load(path, process=False).area == pytest.approx(528e-6, rel=0.01)


def test_default_frame_is_one_on_which_the_region_is_measured(tmp_path, figures):
    run = write_run(tmp_path / "run", region_names=["patch"], frames=[0, 10], hidden_width=200)
    assert run_cli("plot", run, "--only", "patch").err == ""
    assert b"comment frame 0" in (run / "plots" / "surface_patch.ply").read_bytes()


def test_unmeasured_region_gives_a_warning_instead_of_a_surface(tmp_path, figures):
    run = write_run(tmp_path / "run", region_names=["patch"], frames=[0, 10], hidden_width=200)
    assert "not measured" in run_cli("plot", run, "--only", "patch", "--frame", 10).err
    assert not any(run.glob("plots/surface*"))


def test_regions_with_colliding_file_names_get_separate_surfaces(tmp_path, figures):
    run = write_run(tmp_path / "run", region_names=["a b", "A.b", "=1+1"], frames=[0])
    assert run_cli("plot", run).status == 0
    assert len(list(run.glob("plots/surface_*.ply"))) == 3
    assert "=1+1" in get_legend_labels(figures["area"])


@pytest.mark.parametrize(
    ("flags", "fragment"),
    [
        (["--video"], "--input"),
        (["--only", "apex"], "apex"),
        (["--frame", 99], "0 to 20"),
        (["--start", 5], "from 0 to 0.8"),
        (["--trail", "nan"], "--trail"),
    ],
)
def test_invalid_flag_is_rejected(flags, fragment, tmp_path):
    assert_cli_error(run_cli("plot", write_run(tmp_path / "run"), *flags), fragment)


def test_directory_without_tables_is_rejected(tmp_path):
    assert_cli_error(run_cli("plot", tmp_path), "no tracks.csv")


def test_run_without_rows_is_rejected(tmp_path):
    assert_cli_error(run_cli("plot", write_run(tmp_path / "run", frames=[])), "no rows")


def test_file_as_output_directory_is_rejected(tmp_path):
    run = write_run(tmp_path / "run")
    assert_cli_error(run_cli("plot", run, "--out", run / "tracks.csv"), "is a file")


def test_input_with_too_few_frames_is_rejected(tmp_path):
    run = write_run(tmp_path / "run")
    add_input_images(run, 5)
    assert_cli_error(run_cli("plot", run, "--video"), "not what was tracked", "no frame 5")


def test_input_of_another_size_is_rejected(tmp_path):
    run = write_run(tmp_path / "run", frames=range(2))
    add_input_images(run, 2)
    other_input = write_images(tmp_path / "other", [np.zeros((48, 64, 3), np.uint8)] * 2)
    assert_cli_error(run_cli("plot", run, "--input", other_input), "64x48", "321x241")


def test_malformed_summary_is_rejected(tmp_path):
    run = write_run(tmp_path / "run")
    (run / "summary.json").write_text('{"image_size": 7}')
    assert_cli_error(run_cli("plot", run), "summary.json")


def test_moved_input_omits_only_the_overlay(tmp_path, figures):
    run = write_run(tmp_path / "run", frames=[2, 3])
    add_input_images(run, 5).rename(tmp_path / "moved")
    result = run_cli("plot", run, "--only", "apex")
    assert result.status == 0
    assert "no overlay" in result.err
    assert get_legend_labels(figures["depth"])[0] == "apex"


def test_input_flag_locates_a_moved_input(tmp_path, figures):
    run = write_run(tmp_path / "run", frames=[2, 3])
    moved_input = add_input_images(run, 5).rename(tmp_path / "moved")
    assert run_cli("plot", run, "--input", moved_input).err == ""
    assert "overlay" in figures


def test_tables_without_a_summary_are_matched_to_images_by_stamp(tmp_path, figures):
    """A recorded topic numbers its messages, and the tracker may have skipped images."""
    run = write_run(tmp_path / "run", frames=[2, 4, 6])
    rewrite_tables(run, edit_rows=lambda rows: [rows[0], *([int(row[0]) // 2 - 1, *row[1:]] for row in rows[1:])])
    images = write_images(tmp_path / "images", [np.full((240, 320, 3), 30 * index, np.uint8) for index in range(8)])
    assert run_cli("plot", run, "--input", images).err == ""
    assert [image[9, 9, 0] for image in read_video(run / "plots")] == pytest.approx([60, 120, 180], abs=4)


def test_run_of_an_earlier_release_is_plotted(tmp_path, figures):
    assert run_cli("plot", RELEASE / "run", "--out", tmp_path).status == 0
    assert set(figures) == {"displacement", "paths"}
    assert get_legend_labels(figures["displacement"])[:6] == [f"point {index}" for index in range(6)]


@pytest.fixture
def track_arguments(tmp_path):
    """The arguments of a `stir track` command that has already written tmp_path/run."""
    noise = np.random.default_rng(0).integers(0, 255, (120, 160, 3), np.uint8)
    images = write_images(tmp_path / "images", [noise] * 3)
    arguments = ["track", images, "--tracker", "control", "--grid", 2, "--video", "--out", tmp_path / "run"]
    assert run_cli(*arguments).status == 0
    return arguments


@pytest.mark.parametrize("subdirectory", [".", "plots"])
def test_plot_replaces_the_previous_plot_and_preserves_the_run(subdirectory, track_arguments, tmp_path, figures):
    run = tmp_path / "run"
    flags = ["--out", run] if subdirectory == "." else []
    originals = {name: (run / name).read_bytes() for name in ("tracks.csv", "summary.json", "overlay.mp4")}
    assert run_cli("plot", run, "--video", *flags).err == ""
    assert (run / subdirectory / "overlay_redrawn.mp4").exists()
    assert run_cli("plot", run, *flags).err == ""
    assert not (run / subdirectory / "overlay_redrawn.mp4").exists()
    assert {name: (run / name).read_bytes() for name in originals} == originals


@pytest.mark.parametrize("subdirectory", [".", "plots"])
def test_figures_are_backed_up_only_when_a_new_run_changes_the_tables(subdirectory, track_arguments, tmp_path, figures):
    run = tmp_path / "run"
    assert run_cli("plot", run, "--out", run / subdirectory).err == ""
    names = list_png_names(run / subdirectory)
    assert names
    assert run_cli(*track_arguments).err == ""
    assert list_png_names(run / subdirectory) == names
    assert "moved to" in run_cli(*track_arguments, "--grid", 3).err
    assert list_png_names(run / subdirectory) == []
    assert list_png_names(run, "stir-backup/**/*.png") == names


def test_cancelled_plot_preserves_the_previous_plot(tmp_path, figures):
    def cancel_video(completed_count, total_count):
        if total_count == 21:
            raise KeyboardInterrupt

    run = write_run(tmp_path / "run")
    add_input_images(run)
    previous_paths = plot_run(run)
    with pytest.raises(KeyboardInterrupt):
        plot_run(run, video=True, progress=cancel_video)
    assert sorted(run.glob("plots/[!.]*")) == previous_paths


def test_converted_bag_is_plotted(tmp_path, figures):
    assert run_cli("convert", RELEASE / "tracks_bag", "--to", "csv", "--out", tmp_path).status == 0
    assert run_cli("plot", tmp_path).err == ""
    assert set(figures) == {"displacement", "depth", "paths"}
    depths = [1000 * float(row["z"]) for row in read_csv(tmp_path / "tracks.csv") if row["id"] == "0"]
    assert figures["depth"].axes[0].lines[0].get_ydata() == pytest.approx(depths)


def test_first_readme_example_runs(tmp_path, figures, monkeypatch):
    """Uses a small scene, three of its frames, and the fastest tracker."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("stir_tracking.cli.demo.SIZE", (160, 128))
    example = re.search(r"```bash\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text(), re.DOTALL)[1]
    for line in example.replace("\\\n", "").splitlines()[1:]:
        _, command, *arguments = shlex.split(line, comments=True)
        if command == "track":
            arguments += ["--tracker", "control", "--start", "124f", "--end", "126f"]
        assert run_cli(command, *arguments).status == 0
    assert {"overlay", "strain", "displacement"} <= set(figures)
    assert Path("out/run/plots/overlay_redrawn.mp4").exists()
