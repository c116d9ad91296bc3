"""Running a model, on one rank or on several, and leaving it as it was."""
