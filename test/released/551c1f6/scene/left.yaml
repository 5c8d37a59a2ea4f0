camera_matrix:
  data:
  - 256.0
  - 0.0
  - 153.6
  - 0.0
  - 256.0
  - 128.0
  - 0.0
  - 0.0
  - 1.0
distortion_coefficients:
  data:
  - 0.0
  - 0.0
  - 0.0
  - 0.0
  - 0.0
image_height: 256
image_width: 320
projection_matrix:
  data:
  - 256.0
  - 0.0
  - 153.6
  - 0.0
  - 0.0
  - 256.0
  - 128.0
  - 0.0
  - 0.0
  - 0.0
  - 1.0
  - 0.0
rectification_matrix:
  data:
  - 1.0
  - 0.0
  - 0.0
  - 0.0
  - 1.0
  - 0.0
  - 0.0
  - 0.0
  - 1.0
