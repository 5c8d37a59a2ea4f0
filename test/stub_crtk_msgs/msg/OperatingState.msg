std_msgs/Header header
string state  # DISABLED, ENABLED, PAUSED or FAULT
bool is_homed
bool is_busy
