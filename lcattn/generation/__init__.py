"""From prompts to text: sampling, paging, the engine, and `LLM` in front of them. Internal."""
