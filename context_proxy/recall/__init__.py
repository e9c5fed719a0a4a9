"""Finding folded text again, and putting it back beside a question."""
