std_msgs/Header header
uint64 epoch
Trajectory[] trajectories
