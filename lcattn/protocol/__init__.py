"""OpenAI's requests and responses, as pydantic models."""
