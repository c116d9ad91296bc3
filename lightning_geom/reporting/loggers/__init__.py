"""What each kind of logger gets, and under which keys."""
