"""Real vLLM and SGLang frontends, with each model family's parsers and a scripted token source.

These modules also run in the engines' own environments, so they do not import Tokenplane.
"""
