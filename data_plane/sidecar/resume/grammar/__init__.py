"""The grammar of what a JSON schema still allows after the beginning of an answer.

Sent again, a schema would make an engine begin its JSON anew. So the schema is turned into a
grammar (`schema.py`), the client's text is run through that (`matcher.py`), and what is left of it
goes to the engine in GBNF (`gbnf.py`), which vLLM, SGLang and llama.cpp all read. The libraries
behind those engines can do the first two steps, but none of them gives out what is left.
"""
