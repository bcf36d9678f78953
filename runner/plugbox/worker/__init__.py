"""What a long-lived worker keeps for its callers: configurations, harnesses and transcripts."""
