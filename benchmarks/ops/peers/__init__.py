"""Each op's job without hpcflow. A module imports at its top only what all its functions need, as start-up is timed."""
