"""pytest's hooks: the worker that measures, and the controller that writes."""
