"""The Lightning callbacks: when to measure, and the glue to Trainers and strategies."""
