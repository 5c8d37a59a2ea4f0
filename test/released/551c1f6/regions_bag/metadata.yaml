rosbag2_bagfile_information:
  compression_format: ''
  compression_mode: ''
  custom_data: null
  duration:
    nanoseconds: 160000000
  files:
  - duration:
      nanoseconds: 160000000
    message_count: 10
    path: regions_bag.mcap
    starting_time:
      nanoseconds_since_epoch: 1800000000040000123
  message_count: 10
  relative_file_paths:
  - regions_bag.mcap
  ros_distro: rosbags
  starting_time:
    nanoseconds_since_epoch: 1800000000040000123
  storage_identifier: mcap
  topics_with_message_count:
  - message_count: 5
    topic_metadata:
      name: /rig/regions
      offered_qos_profiles: ''
      serialization_format: cdr
      type: stir_msgs/msg/Regions
      type_description_hash: 
        RIHS01_6677ef59671dd801ab5cee5641d46a2e969bb3bd72ca77b39aa7c17536acba69
  - message_count: 5
    topic_metadata:
      name: /rig/tracks
      offered_qos_profiles: ''
      serialization_format: cdr
      type: stir_msgs/msg/TrackedPoints
      type_description_hash: 
        RIHS01_d628a0275b27be7b989a522b941e3024b7c780d2e545f7cddbf1cceefbd3d5f1
  version: 8
