"""From prompts to text: sampling, paging, the engine, and the runner in front. Internal."""
