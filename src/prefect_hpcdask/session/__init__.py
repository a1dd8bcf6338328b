"""One run's cluster and its control loop, in the flow's process."""
