# One point's bounded past, or its forecast, oldest first. Flat arrays, because Python fills those quickly.

int64 id
float64[] stamps     # seconds
float64[] pixels     # u, v per stamp
float64[] positions  # x, y, z per stamp, in metres; NaN without 3D
uint8[] states       # as in TrackedPoint
uint8[] states_3d
