"""The summaries that stand for folded messages: how they are written, merged and worded."""
