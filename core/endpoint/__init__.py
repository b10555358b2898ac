"""Scoring and generating through an OpenAI-compatible server, such as vLLM, SGLang or llama.cpp."""
