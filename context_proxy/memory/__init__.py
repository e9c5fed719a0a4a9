"""Recall across a user's conversations, under `recall.scope: user`.

Their newest branches are kept in memory (cache.py) and joined to the turn's own history as one path (references.py).
So the searches, the ranking and the tool that work on a conversation work on them too (search.py).

Nothing of their text is stored with another conversation. Checkpoints and exchanges hold references, which are followed
for each prompt and lead nowhere once their source has been deleted or edited.
"""
