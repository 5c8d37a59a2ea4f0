# One point. What has no value is NaN.

uint8 LOST=0       # not measured for longer than the timeout; the values are a best guess
uint8 PREDICTED=1  # carried along, not seen
uint8 MEASURED=2   # seen in this image

int64 id
uint8 state
uint8 state_3d

# Pixels of the left image, with pixel centres at integers.
float64 u
float64 v
float64 pixel_variance     # per axis
float64[2] pixel_velocity  # per second; the tracker leaves it NaN

# Metres, in the frame of the enclosing header.
geometry_msgs/Point position
geometry_msgs/Vector3 velocity  # per second; the tracker leaves it NaN
float64[9] covariance           # of the position, row-major

# Image stamps. Zero means never.
builtin_interfaces/Time last_measured
builtin_interfaces/Time last_measured_3d

# Rises whenever the point is measured again after a gap, so that filters can start again.
uint32 reacquired
