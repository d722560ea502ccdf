"""Expert parallelism: each process of a device mesh holds some of the experts."""
