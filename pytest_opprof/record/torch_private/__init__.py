"""Every private interface of torch's that we use."""
