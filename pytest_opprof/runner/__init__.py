"""The pytest side: settings, the sample-and-judge loop, the controller and replicas."""
