"""Which of several ways to compute one thing is the fastest."""
