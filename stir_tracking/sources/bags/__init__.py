"""ROS bags, read without ROS."""
