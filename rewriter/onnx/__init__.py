"""The `.onnx` export. It captures the whole model for itself, and so stands apart from the reports."""
