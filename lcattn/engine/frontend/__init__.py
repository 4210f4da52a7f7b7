"""Between the caller and the engine: parameters, prompts, text, and calls that wait."""
