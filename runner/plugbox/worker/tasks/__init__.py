"""What the worker keeps for UHP's task API: responses, their sessions, uploads and artifacts."""
