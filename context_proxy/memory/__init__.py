"""Recall across a user's conversations, under `recall.scope: user`.

Their newest branches are kept in memory (cache.py), and read by address beside the turn's own history (references.py).
They are a corpus as a conversation is, so the same sources, ranking and tool work on them (search.py).

Nothing of their text is stored with another conversation. Checkpoints and exchanges hold references, which are followed
for each prompt and lead nowhere once their source has been deleted or edited.
"""
