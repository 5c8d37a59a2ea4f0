"""Reports a missing optional dependency, with the command that installs it."""

import shlex
import sys
from importlib.metadata import PackageNotFoundError, version

from stir_tracking.errors import StirError

EXTRAS = {
    "cluster": {"distributed": "dask[distributed]"},
    "raft": {"torchvision": "torchvision"},
    "frames": {"skimage": "scikit-image", "torchmetrics": "torchmetrics", "torchvision": "torchvision"},
    "flow": {"ptlflow": "ptlflow>=0.4.2"},
    "keypoints": {"kornia": "kornia>=0.8.3", "romatch": "romatch", "transformers": "transformers>=4.53"},
    "view": {"flask": "flask>=3", "waitress": "waitress>=3.0.1"},
    "world": {
        "diffusers": "diffusers>=0.32",
        "skimage": "scikit-image",
        "transformers": "transformers>=4.53",
        "vector_quantize_pytorch": "vector-quantize-pytorch>=1.34.5",
    },
}
"""The extras of setup.py: the requirement that provides each module."""
OPENCV_REQUIREMENT = "opencv-contrib-python-headless"
MAX_PYTHON_VERSIONS = {"flow": (3, 13)}
"""The last Python release that an extra supports, where that is older than the last that this package supports."""
_REQUIREMENTS = {"cv2": OPENCV_REQUIREMENT, "PIL": "pillow", "yaml": "pyyaml"}


def format_install_command(*requirements: str) -> str:
    """Return the pip command. It pins the installed NumPy, because an upgrade would break ROS's cv_bridge."""
    try:
        numpy = f"numpy=={version('numpy')}"
    except PackageNotFoundError:
        numpy = "numpy"
    return f"`pip install {shlex.join([*requirements, numpy])}`"


def make_missing_module_error(feature: str, error: ImportError, extra: str = "") -> StirError:
    """Return the error for a `feature` that cannot import a module. With `extra`, it needs that entire extra."""
    module = error.name or "a module"
    package = module.partition(".")[0]
    if extra:
        requirements = list(EXTRAS[extra].values())
    elif extra := next((name for name, modules in EXTRAS.items() if package in modules), ""):
        requirements = [EXTRAS[extra][package]]
    else:
        requirements = [_REQUIREMENTS.get(package, package)]
    origin = f", of the `{extra}` extra" if extra else ""
    if extra in MAX_PYTHON_VERSIONS and sys.version_info[:2] > MAX_PYTHON_VERSIONS[extra]:
        max_version = "{}.{}".format(*MAX_PYTHON_VERSIONS[extra])
        return StirError(
            f"{feature} needs {module}{origin}, which supports Python up to {max_version}: install both there"
        )
    return StirError(f"{feature} needs {module}{origin}: run {format_install_command(*requirements)}")
