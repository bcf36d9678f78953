"""A whole deployment as one file, and back."""
