import os
from pathlib import Path

import pytest
from helpers import run_cli
from hypothesis import settings
from layouts import write_labelled_clip, write_stir

from stir_tracking.sources.synthetic import SyntheticScene

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")

# `make test` sets this, once it has built the messages and confined DDS to loopback.
collect_ignore = [] if os.environ.get("STIR_TEST_ROS") else ["ros"]
os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"
SLOWEST = {"accuracy", "tether_events", "real_data", "evaluate_command", "predictor", "view_page", "training"}


def pytest_collection_modifyitems(items):
    """Run the slowest files first, to balance the load of the two workers."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in SLOWEST)


@pytest.fixture(scope="session")
def data():
    directory = Path(os.environ.get("STIR_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip("the real test data is absent")
    return directory


@pytest.fixture(scope="session")
def scene():
    """The instrument reaches the centre of the image after about two seconds."""
    return SyntheticScene((640, 512), seed=3)


@pytest.fixture(scope="session")
def open_scene():
    return SyntheticScene((640, 512), seed=4, instrument=False)


@pytest.fixture(scope="session")
def stir_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("stir data é")
    write_stir(root, "01", 3)
    write_stir(root, "02", 4)
    return root


@pytest.fixture(scope="session")
def surgwmbench_root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("surgwmbench")
    write_labelled_clip(directory / "source" / "video_01", 3, frame_count=58)
    assert run_cli("convert", directory / "source", "--to", "surgwmbench", "--out", directory / "data").status == 0
    return directory / "data"


@pytest.fixture(scope="session")
def current_typestore():
    from rosbags.typesys import Stores, get_types_from_msg, get_typestore

    store = get_typestore(Stores.ROS2_JAZZY)
    for path in (Path(__file__).parents[1] / "stir_msgs" / "msg").glob("*.msg"):
        store.register(get_types_from_msg(path.read_text(), f"stir_msgs/msg/{path.stem}"))
    return store
