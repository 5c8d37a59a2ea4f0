"""Back ends of the published methods: optical flow, stereo matching, keypoint matching and point tracking."""
