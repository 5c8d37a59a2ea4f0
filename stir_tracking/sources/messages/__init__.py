"""Decodes ROS image and CameraInfo messages, for bags and nodes alike."""
