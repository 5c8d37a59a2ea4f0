# The stamp is the time that the points hold for. From the tracker, that is the image's stamp.
std_msgs/Header header

builtin_interfaces/Time image_stamp
uint32 image_width
uint32 image_height

# Changes with a reset, time going back, or a new size or calibration. Consumers then clear their state.
uint64 epoch

Latency latency
TrackedPoint[] points
