from glob import glob

from setuptools import find_packages, setup

NODES = [
    "tracker",
    "predictor",
    "scan_target",
    "evaluator",
    "dvrk_frame",
    "follower",
    "synthetic_camera",
    "simulated_arm",
    "video_camera",
]
VIEW = ["flask>=3", "waitress>=3.0.1"]
WORLD = ["diffusers>=0.32", "scikit-image", "transformers>=4.53", "vector-quantize-pytorch>=1.34.5"]

setup(
    name="stir_tracking",
    version="0.3.0",
    description="Tracks tissue points in stereo endoscope video, in 2D and 3D, as it streams.",
    license="Apache-2.0",
    python_requires=">=3.12,<3.15",  # from ROS 2 Jazzy's to the last that onnxruntime is built for
    packages=find_packages(include=["stir_tracking*"]),
    package_data={"": ["*.pt", "*.html", "*.msg", "py.typed"], "stir_tracking.view": ["static/*"]},
    data_files=[
        ("share/ament_index/resource_index/packages", ["resource/stir_tracking"]),
        ("share/stir_tracking", ["package.xml"]),
        ("share/stir_tracking/environment", ["resource/stir_on_path.dsv"]),
        ("share/stir_tracking/launch", glob("launch/*.launch.py")),
        ("share/stir_tracking/config", glob("config/*")),
    ],
    # The floors of what rosdep installs are Ubuntu 24.04's releases, which ROS 2 Jazzy uses.
    install_requires=[
        "av>=19",
        "jinja2>=3.1",
        "matplotlib>=3.6",
        "numba>=0.68",
        "numpy>=1.26",
        "onnx>=1.24",
        "onnxruntime>=1.32",  # documents ORT_DISABLE_TELEMETRY
        "opencv-contrib-python-headless>=4.6",
        "pillow>=10.2",
        "pyyaml>=6",
        "rosbags>=0.11",
        "scipy>=1.11",
        "shapely>=2",
        "torch>=2.11",
        "tqdm>=4.66",
    ],
    extras_require={
        "cluster": ["dask[distributed]"],
        "frames": ["scikit-image", "torchmetrics", "torchvision"],
        "raft": ["torchvision"],
        "flow": ["ptlflow>=0.4.2"],
        "keypoints": ["kornia>=0.8.3", "romatch", "transformers>=4.53"],
        "world": WORLD,
        "view": VIEW,
        "test": [
            "dask[distributed]",
            "hypothesis",
            "playwright",
            "pytest",
            "pytest-xdist>=3.8",
            "trimesh",
            *VIEW,
            *WORLD,
        ],
        "lint": ["import-linter", "mypy", "ruff", "types-PyYAML", "types-tqdm"],
    },
    entry_points={
        "console_scripts": [
            "stir = stir_tracking.cli.main:main",
            *(f"{node} = stir_tracking.ros.{node}_node:main" for node in NODES),
        ]
    },
)
