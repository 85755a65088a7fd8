"""Learning from preferences: from listed pairs of clips, or from pairs that a reward ranks."""
