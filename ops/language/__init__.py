"""What a language model needs in order to generate text."""
