"""What a person has laid down, found in their own words with no model. These modules are pure.

prompt/statements.py keeps such sentences through a conversation's folds, and prompt/profile.py across conversations.
"""
