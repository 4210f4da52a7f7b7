"""The `lcattn` command. Internal."""
