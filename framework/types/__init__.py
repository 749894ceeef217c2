"""What is known of a value before it is computed: its dtype, its shape and its dims."""
