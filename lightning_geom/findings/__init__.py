"""What is wrong with a run, in words: rules that are pure functions of its records."""
