"""OpenAI's completions, chat and models routes."""
