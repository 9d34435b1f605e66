"""What was decided and seen, as plain data, and what is kept on disk. It knows no tensor, module or FX node."""
