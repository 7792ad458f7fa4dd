"""Computes the grammar of what a JSON schema still allows after a partial answer.

Sending the schema again would make the engine restart its JSON. Instead, the schema is compiled to
a grammar (`schema.py`), the client's text is matched against it (`matcher.py`), and the remainder
is sent as GBNF (`gbnf.py`), which vLLM, SGLang and llama.cpp all accept. The grammar libraries of
those engines can do the first two steps, but none of them exposes the remainder.
"""
