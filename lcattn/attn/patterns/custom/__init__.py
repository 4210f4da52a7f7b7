"""What lets a user write a pattern: the hook that it implements, and its class as a pytree."""
