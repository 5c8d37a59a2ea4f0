# The metrics of results.json, for one row of it.

std_msgs/Header header
string name  # the tracker or the forecaster
string clip  # empty for the whole run
string[] metrics
float64[] values
