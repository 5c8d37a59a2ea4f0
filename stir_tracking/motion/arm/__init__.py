"""The example follower, and a simulated arm to test it on."""
