"""Closed-book question answering: PopQA, NQ-open, TriviaQA and a user's questions."""

from .api import probe_qa

__all__ = ["probe_qa"]
