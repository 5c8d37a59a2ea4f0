std_msgs/Header header  # as on tracks
uint64 epoch
Region[] regions
