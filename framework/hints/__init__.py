"""What is public, and messages for calls and habits from other frameworks."""
