"""What changes the results on request: the budget for the error, and linears in 8 bits as its knobs."""
