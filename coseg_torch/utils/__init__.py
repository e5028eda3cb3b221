"""General-purpose helpers for tensors, images, devices, threads and timing."""
