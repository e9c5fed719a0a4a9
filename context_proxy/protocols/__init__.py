"""The three client protocols: Chat Completions, Responses and Messages.

Start at `adapter.py`, which says what the proxy needs from a protocol. Each subpackage provides that for one protocol,
and the modules beside them hold what the three have in common.
"""
