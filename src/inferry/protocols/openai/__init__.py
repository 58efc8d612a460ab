"""OpenAI's routes, with the fields that vLLM, llama.cpp and Cohere add to them."""
