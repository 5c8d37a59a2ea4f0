# The patch of tissue under a scan. Unless the status is OK, there is no target and the pose is NaN.

uint8 IDLE=0
uint8 OK=1
uint8 TOO_FEW_POINTS=2
uint8 POINTS_IN_A_LINE=3
uint8 STALE=4
uint8 NEW_EPOCH=5
uint8 OFF_THE_PATCH=6  # too few points are visible near the target

std_msgs/Header header
uint64 epoch
uint8 status
string reason  # empty when OK

geometry_msgs/Pose pose  # of the middle: z is the normal, towards the camera, and x stays with the tissue
float64 residual         # root mean square distance of the inliers from the surface, in metres
int64[] inliers          # ids
int64[] outliers         # ids of points that are visible, but not on the surface
float64 progress         # along the path, 0 to 1
