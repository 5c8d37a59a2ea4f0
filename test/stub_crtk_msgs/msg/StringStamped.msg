std_msgs/Header header
string string
