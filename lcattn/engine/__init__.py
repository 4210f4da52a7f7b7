"""The engine: requests, the scheduler, the paged cache and the model runner. Internal."""
