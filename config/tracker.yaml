# Every parameter of the tracker node, at its default. docs/reference.md describes them.
/**/tracker:
  ros__parameters:
    tracker: "tether"
    device: "auto"
    timeout: 1.0
    frozen_after: 0.5
    history: 2.0
    max_points: 4096
    width: 448
    weights: ""
    eye_order: "check"
    side_by_side: false
    field: "both"
    geometry: "auto"
    slop: 0.0
    offset: 0.0
    mono: false
    transport: "auto"
    reliability: "auto"
    calibration: ""
    right_calibration: ""
    frame_id: ""
    trajectory_length: 50
    save_folder: "~/.ros/stir_tracking"
