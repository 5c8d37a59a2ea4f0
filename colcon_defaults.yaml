# colcon stops at the root package.xml, and would never find stir_msgs.
build: {base-paths: [., stir_msgs]}
test: {base-paths: [., stir_msgs]}
list: {base-paths: [., stir_msgs]}
