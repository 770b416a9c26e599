"""Export to ONNX. Importing any of its modules needs the `onnx` extra."""
